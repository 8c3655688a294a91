"""Decides what a worker may be sent for a request: token IDs, the original text, or nothing."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.rendered import Feature
from render_serve.protocol.sampling import SamplingParams
from render_serve.router.profile import Grade, Profile

Mode: TypeAlias = Literal["tokens", "text"]


class Decision(NamedTuple):
    mode: Mode | None  # None: nothing.
    reason: str  # One of a few words, for metrics and `x-render-reason`.
    subject: str = ""  # The feature, parameter or limit that the reason is about.


@dataclass(frozen=True, slots=True, kw_only=True)
class Needs:
    """What a request asks of a worker."""

    digest: str | None  # None: the IDs are not exact, or nothing can vouch for them.
    length: int
    features: frozenset[Feature] = frozenset({Feature.TEXT})
    capabilities: frozenset[str] = frozenset()
    has_text: bool = False
    escaped: bool = False
    weights: str | None = None  # Set for a stream that moves.


def needs_of(request: TokenRequest, own_digest: str | None) -> Needs:
    digest, length = request.fingerprint or own_digest, len(request.token_ids)
    capabilities = capabilities_for(request.sampling, request.cache_salt)
    if (origin := request.origin) is None:
        return Needs(digest=digest, length=length, capabilities=capabilities)
    return Needs(
        digest=digest if origin.exact and own_digest else None,
        length=length,
        features=origin.features | {Feature.TEXT},
        capabilities=capabilities,
        has_text=origin.relayable,
        escaped=origin.escaped,
    )


def capabilities_for(sampling: SamplingParams, cache_salt: str | None) -> frozenset[str]:
    shape = sampling.structured_outputs
    has_state = (
        shape is not None
        or (sampling.seed is not None and sampling.temperature > 0)
        or (sampling.presence_penalty, sampling.frequency_penalty) != (0, 0)
        or sampling.repetition_penalty != 1
    )
    wanted = {
        "logprobs": sampling.logprobs is not None,
        "prompt_logprobs": sampling.prompt_logprobs is not None,
        "processed_logprobs": sampling.logprobs is not None
        and sampling.logprobs_mode == "processed_logprobs",
        "structured_outputs": shape is not None,
        "regex": shape is not None and (shape.regex is not None or shape.choice is not None),
        "grammar": shape is not None and shape.grammar is not None,
        "delayed_grammar": shape is not None and bool(shape.after_token_ids),
        "logit_bias": bool(sampling.logit_bias),
        "min_tokens": sampling.min_tokens > 0,
        "cache_salt": cache_salt is not None,
        # Without state, earlier output is just more prompt, and any engine can go on from it.
        "resume": sampling.resumed_tokens > 0 and has_state,
    }
    return frozenset(name for name, used in wanted.items() if used)


def decide(needs: Needs, profile: Profile, fallback: bool) -> Decision:
    """`fallback` lets a worker that does not match have the text."""
    if profile.grade is Grade.OTHER_MODEL:
        return Decision(None, "other_model")
    if needs.weights is not None and profile.weights != needs.weights:
        return Decision(None, "weights")
    if profile.max_model_len is not None and needs.length >= profile.max_model_len:
        return Decision(None, "context_length", str(profile.max_model_len))
    ours = profile.engine == "render-serve"
    media = Feature.MEDIA in needs.features
    lacking = "media" if media else min(needs.capabilities - profile.capabilities, default=None)
    # A stock engine may do more on its own routes than its adapter can ask of it. Ours cannot.
    if lacking and (ours or lacking == "cache_salt" or not needs.has_text):
        return Decision(None, "capability", lacking)
    objection = _objection(needs, profile)
    if objection is None:
        if not lacking:
            stated = profile.grade in (Grade.STATED, Grade.PROBED)
            return Decision("tokens", profile.grade.value if stated else "matched")
        objection = Decision(None, "media") if media else Decision(None, "capability", lacking)
    elif not fallback:
        return objection
    if not needs.has_text or not profile.accepts_text:
        return objection
    if needs.escaped and not profile.escapes:
        return Decision(None, "control_text")
    return objection._replace(mode="text")


def _objection(needs: Needs, profile: Profile) -> Decision | None:
    """Why this worker would not have made the same IDs itself."""
    if profile.grade is Grade.UNPROBED:
        return Decision(None, "unprobed")
    if Feature.MEDIA in needs.features:
        if profile.grade is Grade.MISMATCHED:
            return Decision(None, "fingerprint_mismatch")
    elif needs.digest is None:
        return Decision(None, "inexact")
    elif needs.digest not in profile.digests:
        return Decision(None, "fingerprint_mismatch")
    if profile.grade is Grade.PROBED:
        failed = [f for f in needs.features if f != Feature.MEDIA and not profile.features.get(f)]
        if failed:
            return Decision(None, "probe_failed", min(failed).value)
    return None
