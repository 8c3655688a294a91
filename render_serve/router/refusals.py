"""Words the error for a request that no worker could take."""

from collections.abc import Mapping

from render_serve.protocol.errors import Overloaded, RenderError, ServeError, Unavailable
from render_serve.router.gate import Decision, Needs
from render_serve.router.worker import State, Worker

_CAUSES = {
    "other_model": "serves another model",
    "weights": "does not report the same weights",
    "context_length": "has a context of {} tokens",
    "capability": "does not support {}",
    "fingerprint_mismatch": "has another render fingerprint",
    "probe_failed": "renders '{}' differently",
    "unprobed": "cannot be probed",
    "inexact": "cannot be sent these IDs, which nothing vouches for",
    "media": "cannot be sent media with token IDs",
    "control_text": "would read control-token text in the request as control tokens "
    "(--control-tokens parse allows that)",
}
_PARAMS = {
    "media": "messages",
    "processed_logprobs": "logprobs_mode",
    **dict.fromkeys(("regex", "grammar", "delayed_grammar"), "structured_outputs"),
}


def refusal(
    needs: Needs, decisions: Mapping[Worker, Decision | None], busy: bool
) -> tuple[str, ServeError]:
    """The reason, for metrics, and the error. It names no address: `GET /workers` has those."""
    if busy:
        return "busy", Overloaded("every worker that could take this request is busy")
    refused = [d for d in decisions.values() if d is not None and d.mode is None]
    causes = sorted({_CAUSES[d.reason].format(d.subject) for d in refused})
    if len(refused) < len(decisions) or not decisions:
        also = f" (any other {' or '.join(causes)})" if causes else ""
        return "no_worker", Unavailable(f"no worker that could take this request is up{also}")
    serving = [d for d in refused if d.reason != "other_model"]
    all_up = all(worker.state is State.UP for worker in decisions)
    if serving and all_up and all(d.reason == "context_length" for d in serving):
        longest = max(int(d.subject) for d in serving)
        message = f"the prompt has {needs.length} tokens, and the workers' context is {longest}"
        return "context_length", RenderError(message, param="input_tokens")
    if serving and all_up and all(d.reason == "capability" for d in serving):
        name = serving[0].subject
        error = RenderError(f"no worker supports {name}", param=_PARAMS.get(name, name))
        return "capability", error
    message = f"no worker can take this request: each {' or '.join(causes)}; see GET /workers"
    return (serving or refused)[0].reason, Unavailable(message)
