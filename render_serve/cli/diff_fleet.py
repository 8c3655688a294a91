"""The part of `diff` that asks whether token IDs would reach a worker."""

import msgspec

from render_serve.backends.backend import Backend
from render_serve.backends.grading import Grader
from render_serve.backends.ours import Ours
from render_serve.backends.profile import Grade
from render_serve.backends.vllm import Unknown
from render_serve.cli.diff_findings import Findings
from render_serve.cli.fingerprint_targets import Target
from render_serve.fingerprint.differences import printable
from render_serve.protocol.errors import SetupError
from render_serve.protocol.rendered import Feature

_PLAIN_CHAT = (Feature.TEXT, Feature.CHAT)


class _Worker(msgspec.Struct):
    """A row of `/workers`, from a router of any release."""

    url: str
    state: str
    model: str | None = None
    grade: str | None = None
    detail: str = ""
    explanation: str = ""
    features: dict[str, bool] = {}

    @property
    def obstacle(self) -> str | None:
        """Why a plain chat would not reach it as IDs."""
        if self.state not in ("up", "checking"):
            return f"{self.state}: {self.detail}" if self.detail else self.state
        if self.grade in (Grade.MATCHED, Grade.STATED) or all(map(self.features.get, _PLAIN_CHAT)):
            return None
        return f"{self.grade}: {self.explanation}"


async def check_workers(name: str, target: Target, found: Findings) -> bool:
    """False for a router with no worker that takes IDs. Raises `SetupError`."""
    router = target.source
    if not isinstance(router, Ours) or router.info.get("role") != "router":
        return True
    answer = await router.transport.ask(router.url, "/workers")
    try:
        workers = msgspec.convert(answer.fields.get("workers"), list[_Worker])
    except msgspec.ValidationError as error:
        raise SetupError(
            f"{router.url} does not list its workers (HTTP {answer.status})"
        ) from error
    workers = [worker for worker in workers if worker.model in (None, *router.models)]
    taking = sum(worker.obstacle is None for worker in workers)
    found.facts[name.lower()]["workers"] = [
        {**msgspec.structs.asdict(w), "takes_ids": w.obstacle is None} for w in workers
    ]
    found.say(f"\nWorkers behind {name} that take token IDs: {taking} of {len(workers)}.")
    for worker in workers:
        if worker.obstacle is not None:
            first, *rest = f"{worker.url} is {worker.obstacle}".splitlines()
            found.say("\n    ".join(map(printable, [f"  {first}", *rest])))
    return taking > 0


async def note_grade(grader: Grader, engine: Backend, found: Findings) -> None:
    """What a router with default flags would make of a stock engine."""
    if isinstance(engine, Unknown):  # It is not probed until the operator names its engine.
        return
    report = await grader.grade(engine, strict=False)
    takes_ids = report.passed.issuperset(_PLAIN_CHAT)
    found.facts["routing"] = {
        "grade": report.grade,
        "takes_ids": takes_ids,
        "features": report.features,
        "habits": report.habits,
    }
    if report.habits:
        found.say(f"\nThe engine is compatible. It has these habits of {engine.name}:")
        found.say("\n".join(f"  {feature}: it {habit}" for feature, habit in report.habits.items()))
    if lines := report.lines(("predicted", "engine")):
        found.say("\nNo habit of its engine explains this:\n" + "\n".join(lines))
    failed = ", ".join(feature for feature, passed in report.features.items() if not passed)
    if not takes_ids:
        found.say("A router would send it no chat as token IDs.")
    else:
        found.say(f"A router would send it token IDs{f', except for: {failed}' if failed else ''}.")
