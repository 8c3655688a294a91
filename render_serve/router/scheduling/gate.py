"""Decides what a worker may be sent for a request: token IDs, the original text, or nothing."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

from render_serve.backends.profile import ESCAPED_IMAGES, IMAGES, Grade, Profile
from render_serve.dialects.fields import quoted
from render_serve.protocol.engine import SamplingParams, TokenRequest
from render_serve.protocol.errors import NotFound, Overloaded, RenderError, ServeError, Unavailable
from render_serve.protocol.rendered import Feature
from render_serve.router.pool.worker import State, Worker

Mode: TypeAlias = Literal["tokens", "text"]
_TEXT = frozenset({Feature.TEXT})
CAUSES = {
    "other_model": "serves another model",
    "prefill_only": "has role=prefill",
    "adapter": "does not have this adapter",
    "weights": "does not report the same weights",
    "context_length": "has a context of {} tokens",
    "capability": "does not support {}",
    "fingerprint_mismatch": "has another render fingerprint",
    "probe_failed": "renders '{}' differently",
    "misexpanded": "may make other tokens of its {}, as one of them did",
    "unprobed": "cannot be probed",
    "inexact": "cannot be sent these IDs, which nothing vouches for",
    "media": "cannot be sent media with token IDs",
    "needs_ids": "can be sent this request only as text, which would lose its {}",
    "control_text": "would read control-token text in the request as control tokens "
    "(--control-tokens parse allows that)",
}
# No value of --control-tokens lets a spelled placeholder go as text.
_CAUSES_WITH_IMAGES = CAUSES | {
    "control_text": "can be sent its images only as text, and would then read its control-token "
    "text as control tokens (vLLM needs --enable-scale-out and the router's --mm-processor-kwargs)"
}
_REMEDIES = {
    "media": " that is not rendered. A vision model's images are, if they come as data URLs",
    IMAGES: ": to take them beside token IDs, vLLM needs --enable-scale-out; see GET /workers",
    ESCAPED_IMAGES: ", that is, images beside text that may spell their placeholder: "
    "SGLang may need --mm-preprocess-cache-size-mb",
}
_PARAMS = {
    **dict.fromkeys(("media", IMAGES, ESCAPED_IMAGES), "messages"),
    "processed_logprobs": "logprobs_mode",
    **dict.fromkeys(("regex", "grammar", "delayed_grammar", "early_grammar"), "structured_outputs"),
}


class Decision(NamedTuple):
    mode: Mode | None  # None: nothing.
    reason: str  # One of a few words, for metrics and `x-render-reason`.
    subject: str = ""  # The feature, parameter or limit that the reason is about.


@dataclass(frozen=True, slots=True, kw_only=True)
class Needs:
    """What a request asks of a worker."""

    digest: str | None  # None: the IDs are not exact, or nothing can vouch for them.
    length: int
    adapter: str | None = None
    features: frozenset[Feature] = _TEXT
    capabilities: frozenset[str] = frozenset()
    has_text: bool = False
    needs_ids: str | None = None  # The field for whose sake the text must not be sent.
    escaped: bool = False
    misexpanded: bool = False  # A stock engine made other tokens of its images.
    early_grammar: bool = False  # Its constraint applies before the reasoning has ended.
    weights: str | None = None  # Set for a mid-stream failover.
    prefill: bool = False  # It is the first leg of a request that is split.
    like: Worker | None = None  # It has the rest of the work, so their weights must not differ.

    @property
    def kind(self) -> Hashable:
        """Requests of one kind get the same decision from any worker that they fit."""
        return _kind(self)


_kind = attrgetter(*(f.name for f in fields(Needs) if f.name not in ("length", "adapter", "like")))


def needs_of(request: TokenRequest, own_digest: str | None) -> Needs:
    digest, length = request.fingerprint or own_digest, len(request.token_ids)
    adapter, capabilities = request.adapter, capabilities_for(request.sampling, request.cache_salt)
    origin = request.origin
    features = origin.features | _TEXT if origin else _TEXT
    if request.images or Feature.IMAGES in features:
        # Beside media that was left out they only add to the count, and a cut may have left none.
        are_sent = request.images and Feature.MEDIA not in features
        features = features | {Feature.IMAGES} if are_sent else features - {Feature.IMAGES}
    if origin is None:
        return Needs(
            digest=digest,
            length=length,
            adapter=adapter,
            features=features,
            capabilities=capabilities,
            escaped=bool(request.images),  # Nothing says that these IDs spell no placeholder.
        )
    return Needs(
        digest=digest if origin.exact and own_digest else None,
        length=length,
        adapter=adapter,
        features=features,
        capabilities=capabilities,
        has_text=origin.relayable,
        needs_ids=origin.needs_ids,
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


def fits(needs: Needs, profile: Profile) -> bool:
    if needs.adapter is not None and needs.adapter not in profile.adapters:
        return False
    return profile.max_model_len is None or needs.length < profile.max_model_len


def decide(needs: Needs, profile: Profile, fallback: bool) -> Decision:
    """`fallback` lets a worker that does not match have the text."""
    if profile.grade is Grade.OTHER_MODEL:
        return Decision(None, "other_model")
    if profile.prefills_only != needs.prefill:
        return Decision(None, "prefill_only")
    if needs.adapter is not None and needs.adapter not in profile.adapters:
        return Decision(None, "adapter")
    if needs.weights is not None and profile.weights != needs.weights:
        return Decision(None, "weights")
    if not fits(needs, profile):
        return Decision(None, "context_length", str(profile.max_model_len))
    ours = profile.ours
    media = Feature.MEDIA in needs.features
    lacking = "media" if media else min(_lacking(needs, profile), default=None)
    if needs.early_grammar and profile.waits_for_reasoning:
        lacking = lacking or "early_grammar"
    # A stock engine may do more on its own routes than we can ask of it with IDs. Ours cannot.
    if lacking and (ours or lacking == "cache_salt" or not needs.has_text):
        return Decision(None, "capability", lacking)
    objection = _objection(needs, profile)
    if objection is None:
        if not lacking:
            return Decision("tokens", "matched" if ours else profile.grade.value)
        objection = Decision(None, "media") if media else Decision(None, "capability", lacking)
    elif not fallback:
        return objection
    if not needs.has_text or not profile.accepts_text:
        return objection
    if needs.escaped and not profile.escapes:
        return Decision(None, "control_text")
    if needs.needs_ids and objection.reason in ("capability", "media"):
        return Decision(None, "capability", f"{lacking} together with {needs.needs_ids}")
    if needs.needs_ids:
        return Decision(None, "needs_ids", needs.needs_ids)
    return objection._replace(mode="text")


def decide_each(
    needs: Needs, workers: Iterable[Worker], fallback: bool
) -> dict[Worker, Decision | None]:
    """For the workers that stay, whatever their state. None: it has yet to be inspected."""
    return {
        worker: Decision(None, "prefill_only")
        if worker.target.role == "prefill"
        else worker.known and decide(needs, worker.known.profile, fallback)
        for worker in workers
        if worker.state is not State.DRAINING
    }


def _lacking(needs: Needs, profile: Profile) -> frozenset[str]:
    if Feature.IMAGES not in needs.features:
        return needs.capabilities - profile.capabilities
    at_risk = needs.escaped and IMAGES in profile.capabilities and not profile.ours
    wanted = needs.capabilities | {ESCAPED_IMAGES if at_risk else IMAGES}
    return wanted - (profile.capabilities - profile.not_with_images)


def _objection(needs: Needs, profile: Profile) -> Decision | None:
    """Why this worker is not known to have our vocabulary, template and settings."""
    if profile.grade is Grade.UNPROBED:
        return Decision(None, "unprobed")
    if Feature.MEDIA in needs.features:
        if profile.grade is Grade.MISMATCHED:
            return Decision(None, "fingerprint_mismatch")
    elif needs.digest is None:
        return Decision(None, "inexact")
    elif needs.digest not in profile.digests:
        return Decision(None, "fingerprint_mismatch")
    if profile.features:
        # An engine that cannot be sent images beside IDs has not been found to differ on them.
        moot = {Feature.MEDIA, *(() if IMAGES in profile.capabilities else (Feature.IMAGES,))}
        if failed := [f for f in needs.features - moot if not profile.features.get(f)]:
            return Decision(None, "probe_failed", min(failed).value)
    if needs.misexpanded and not profile.ours:
        return Decision(None, "misexpanded", IMAGES)
    return None


def refusal(
    needs: Needs, decisions: Mapping[Worker, Decision | None], busy: bool
) -> tuple[str, ServeError]:
    """The reason, for metrics, and the error. It names no address: `GET /workers` has those."""
    if busy:
        return "busy", Overloaded("every worker that could take this request is busy")
    refused = [d for d in decisions.values() if d is not None and d.mode is None]
    words = _CAUSES_WITH_IMAGES if Feature.IMAGES in needs.features else CAUSES
    causes = sorted({words[d.reason].format(d.subject) for d in refused})
    if len(refused) < len(decisions) or not decisions:
        also = f" (any other {' or '.join(causes)})" if causes else ""
        return "no_worker", Unavailable(f"no worker that could take this request is up{also}")
    serving = [d for d in refused if d.reason not in ("other_model", "prefill_only", "adapter")]
    all_up = all(w.state is State.UP or w.target.role == "prefill" for w in decisions)
    if not serving and all_up and any(d.reason == "adapter" for d in refused):
        why = f"no worker has the adapter {quoted(needs.adapter or '')} any more"
        return "adapter", NotFound(why, param="model")
    if serving and all_up and all(d.reason == "context_length" for d in serving):
        longest = max(int(d.subject) for d in serving)
        message = f"the prompt has {needs.length} tokens, and the workers' context is {longest}"
        return "context_length", RenderError(message, param="input_tokens")
    if serving and all_up and all(d.reason == "capability" for d in serving):
        name = serving[0].subject.partition(" ")[0]
        message = f"no worker supports {serving[0].subject}{_REMEDIES.get(name, '')}"
        return "capability", RenderError(message, param=_PARAMS.get(name, name))
    message = f"no worker can take this request: each {' or '.join(causes)}; see GET /workers"
    return (serving or refused)[0].reason, Unavailable(message)
