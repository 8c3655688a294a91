"""What `diff` has found so far: sentences for people, and facts for `--json`."""

import json
from collections.abc import Callable, Iterable

from render_serve.backends.backend import Backend
from render_serve.backends.comparing import Outcome
from render_serve.cli.fingerprint_targets import Target
from render_serve.protocol.conversation import Json

NAMES = ("A", "B")
_MOST_LISTED = 200


class Findings:
    def __init__(self, echo: Callable[[str], None] | None) -> None:
        """Without `echo`, the sentences are kept for the JSON."""
        self._lines: list[str] = []
        self.say = echo or self._lines.append
        self.facts: Json = {"same": False}

    def add_sides(self, *targets: Target) -> None:
        for name, target in zip(NAMES, targets, strict=True):
            self.facts[name.lower()] = {
                "name": target.name,
                "engine": target.source.name if isinstance(target.source, Backend) else None,
                "fingerprint": target.manifest and target.manifest.digest,
            }

    def count(self, kind: str, outcomes: Iterable[Outcome]) -> None:
        tally = self.facts.setdefault(kind, {"compared": 0, "differing": 0, "differences": []})
        for outcome in outcomes:
            tally["compared"] += outcome.agrees or outcome.differs
            tally["differing"] += outcome.differs
            if outcome.differs and tally["differing"] <= _MOST_LISTED:
                tally["differences"].append(_difference(outcome))

    def to_json(self) -> str:
        return json.dumps({**self.facts, "report": "\n".join(self._lines)}, indent=1)


def _difference(outcome: Outcome) -> Json:
    fields: Json = {"name": outcome.probe.name, "feature": outcome.probe.feature}
    sides: list[Json]
    if (found := outcome.difference) is None:
        sides = [{"refusal": refusal and str(refusal)} for refusal in outcome.refusals]
    else:
        fields["position"] = found.position
        sides = [{"ids": side.ids, "pieces": side.pieces} for side in (found.ours, found.theirs)]
    return {**fields, "a": sides[0], "b": sides[1]}
