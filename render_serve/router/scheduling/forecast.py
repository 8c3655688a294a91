"""What the gate would decide now, for those who only look. Nothing is booked or counted."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from render_serve.backends.profile import KV_TRANSFER, Grade, Profile
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Feature
from render_serve.router.pool.worker import State, Worker
from render_serve.router.scheduling.gate import (
    CAUSES,
    Decision,
    Needs,
    decide,
    decide_each,
    refusal,
)

_STATES = {
    State.STARTING: "has not been inspected yet",
    State.CHECKING: "is being checked",
    State.DOWN: "is down",
    State.DRAINING: "is draining, and leaves when its open requests end",
}
_TRUSTED = {
    Grade.MATCHED: "has the router's render fingerprint",
    Grade.STATED: "is stated to have the router's render fingerprint",
    Grade.PROBED: "gave the router's IDs on probes",
    Grade.COMPATIBLE: "gave the IDs that its engine's habits predict",
}
_CHAT = frozenset({Feature.TEXT, Feature.CHAT})


def forecast(needs: Needs, workers: Sequence[Worker], fallback: bool) -> str | None:
    """Why a request would go as text, or None for token IDs. Raises the router's refusal."""
    decisions = decide_each(needs, workers, fallback)
    usable = [d for worker, d in decisions.items() if d and d.mode and worker.in_service]
    if not usable:
        raise refusal(needs, decisions, busy=False)[1]
    if any(decision.mode == "tokens" for decision in usable):
        return None
    return f"each worker that can take it {' or '.join(sorted(set(map(_cause, usable))))}"


def treatment(worker: Worker, pool: Sequence[Worker], model: ServedModel, fallback: bool) -> Json:
    """What a worker is sent for a plain chat and why, and the features for which that differs."""
    if worker.state is not State.UP or worker.known is None:
        return _sent(None, f"it {_STATES.get(worker.state, _STATES[State.STARTING])}")
    profile = worker.known.profile
    plain = Needs(digest=model.renderer.digest, length=1, features=_CHAT, has_text=True)
    if profile.prefills_only:
        plain = replace(plain, prefill=True, has_text=False, capabilities=frozenset({KV_TRANSFER}))
    usual = decide(plain, profile, fallback)
    why = _why(usual, profile)
    if profile.prefills_only and usual.mode:
        if not any(w.state is State.UP and w.acts_as("decode") for w in pool):
            return _sent(None, "it has role=prefill, and no worker that can decode for it is up")
        why = f"it has role=prefill, so it only computes long prompts for decode workers; {why}"
    variants = _variants(plain, bool(model.renderer.image_processor), model.manifest.escapes)
    exceptions = [
        {"feature": feature.value, "mode": decision.mode, "why": _why(decision, profile)}
        for feature, needs in variants
        if (decision := decide(needs, profile, fallback)).mode != usual.mode
    ]
    return _sent(usual.mode, why, exceptions)


@functools.lru_cache(maxsize=64)  # An open inspector asks about every worker every few seconds.
def _variants(plain: Needs, has_images: bool, escapes: bool) -> Sequence[tuple[Feature, Needs]]:
    variants = []
    for feature in Feature:
        if feature is Feature.MEDIA or (feature is Feature.IMAGES and not has_images):
            continue
        base = {Feature.TEXT} if feature is Feature.COMPLETION else _CHAT
        escaped = feature is Feature.CONTROL_TEXT and escapes
        needs = replace(plain, features=frozenset({*base, feature}), escaped=escaped)
        variants.append((feature, needs))
    return variants


def _sent(mode: str | None, why: str, exceptions: Sequence[Json] = ()) -> Json:
    return {"mode": mode, "why": why, "exceptions": list(exceptions)}


def _why(decision: Decision, profile: Profile) -> str:
    if decision.mode != "tokens":
        return f"it {_cause(decision)}"
    return f"it {_TRUSTED.get(profile.grade, 'passed the probes for this feature')}"


def _cause(decision: Decision) -> str:
    return CAUSES[decision.reason].format(decision.subject)
