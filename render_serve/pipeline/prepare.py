"""The one way from a request's body to its prompts, their sampling and their warnings.

The library, the routes, the inspector, the command line, the probes and the router's re-checks
all call `prepare`.
"""

import dataclasses
import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from render_serve.dialects.fields import DEFAULT_RULES, Rules, check_count
from render_serve.dialects.registry import HISTORY_KEYS, READERS
from render_serve.dialects.sampling import refuse_foreign_sampling
from render_serve.dialects.wishes import dropped_transfer
from render_serve.pipeline.body import Body
from render_serve.pipeline.field_paths import locate_error, locate_notice, locate_span
from render_serve.pipeline.kept_tokens import Lookup, TokenMemory, render_kept
from render_serve.pipeline.known_bodies import Recall
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.outlines import outline
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Notice, Prompt
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.errors import RenderError, refuse
from render_serve.protocol.outline import Outline
from render_serve.protocol.rendered import Rendered, TokenIds
from render_serve.render import budget, turns
from render_serve.render.images.reading import inline_images
from render_serve.render.lengths import check_fits

# Each checks less than the one before it.
Purpose: TypeAlias = Literal[
    "generate",
    "render",  # Lets through sampling that none of our engines can do.
    "prompt",  # Returns no sampling, so refuses nothing for what is asked of the reply.
    "inspect",  # Lets a prompt pass the context.
    "count",  # Does not look at the output limit.
]


class PrepareOptions(NamedTuple):
    """All that shapes a request, apart from its body and its model."""

    purpose: Purpose = "render"
    limits: Rules = DEFAULT_RULES
    date: datetime.date | None = None  # In place of today's.
    omit_media: bool = False
    memory: TokenMemory | None = None  # A router's, of the tokens that were sampled.
    outlines: bool = False  # For a router, which compares a chat with its previous turn.


@dataclass(slots=True)
class Prepared:
    """`rendered` and `sampling` have one item for each prompt. Paths are the caller's own."""

    model: ServedModel
    body: Body
    call: Call
    rendered: list[Rendered]
    sampling: list[SamplingParams]  # Only to generate or render.
    trimmed: bool
    turn: turns.Turn | None = None
    lookup: Lookup | None = None  # In `PrepareOptions.memory`.
    outline: Outline | None = None

    def keep(self) -> None:
        """Lets the conversation's next turn go on from this one. It can wait for the reply."""
        if self.turn and self.body.recall:
            images = inline_images(self.call.prompts[0]) if self.rendered[0].images else ()
            uncopied = sum([len(image.data) for image in images])
            self.body.recall.keep(self.body.json, self.turn, uncopied)

    @property
    def prompt_tokens(self) -> int:
        """As usage counts them."""
        return sum([len(rendered.ids) - rendered.uncounted_tokens for rendered in self.rendered])

    def warnings(self, *rendered: Rendered) -> list[Notice]:
        """The request's own, and those of these prompts."""
        own = (notice for prompt in rendered for notice in prompt.warnings)
        return list(dict.fromkeys([*self.body.warnings, *self.call.warnings, *own]))


def recall_for(model: ServedModel, path: str) -> Recall | None:
    """For `parse_body`, so that `prepare` can go on from the conversation's previous turn."""
    store, key = model.renderer.beginnings, HISTORY_KEYS.get(path)
    return Recall(store, key) if store and key else None


def prepare(model: ServedModel, path: str, body: Body, options: PrepareOptions) -> Prepared:
    """`path` is one of `READERS`. Raises `RenderError`."""
    turn = body.recall.turn(body.json) if body.recall else None
    prepared = turns.within(
        turn, lambda: prepare_call(model, body, read_request(model, path, body, options), options)
    )
    prepared.turn = turn
    return prepared


def read_request(model: ServedModel, path: str, body: Body, options: PrepareOptions) -> Call:
    """The first half of `prepare`, for a router that has a render service do the rendering."""
    rules, generates = rules_for(model, options.limits), options.purpose == "generate"
    call = READERS[path](body.json, rules._replace(generates=True) if generates else rules)
    if generates:
        unread = refuse_foreign_sampling(call.foreign_sampling) + dropped_transfer(body.json)
        call.warnings = [*call.warnings, *unread]
        check_count("prompt", len(call.prompts) * call.n, options.limits.max_n, "--max-n")
    return call


def rules_for(model: ServedModel, limits: Rules) -> Rules:
    habits = model.renderer.vllm_habits
    return limits if habits is None else limits._replace(match_vllm=True, vllm_habits=habits)


def prepare_call(
    model: ServedModel,
    body: Body,
    call: Call,
    options: PrepareOptions,
    given: Sequence[Rendered] = (),
) -> Prepared:
    """The second half. `given` are the prompts, if they have been rendered elsewhere."""
    prepared = Prepared(model, body, call, [], [], False)
    purpose, context = options.purpose, model.renderer.max_model_len
    checks_length = purpose not in ("inspect", "count")

    def render(at: int, call: Call) -> Rendered:
        if given:
            return dataclasses.replace(given[at])
        if not call.trims_history or context is None:
            return _render(model, call.prompts[at], call, options, checks_length)
        rendered, prepared.trimmed = _render_to_fit(model, call, options, context)
        if checks_length:
            check_fits(len(rendered.ids), context, "input")
        return rendered

    for at, prompt in enumerate(call.prompts):
        if options.memory is None or call.prefix or not isinstance(prompt, Conversation):
            prepared.rendered.append(render(at, call))
        else:
            lookup = prepared.lookup = options.memory.look_up(model, prompt, options.date)
            prepared.rendered.append(render_kept(lookup, call, partial(render, at), context))
            lookup.is_trimmed = prepared.trimmed
    for prompt, rendered in zip(call.prompts, prepared.rendered, strict=True):
        if call.reply.return_prompt_text and rendered.kept_tokens and rendered.text is None:
            rendered.text = model.renderer.tokenizer.decode(rendered.token_ids)
        notices = [] if purpose == "count" else _lowered(call, len(rendered.ids), context)
        if purpose in ("generate", "render"):
            prepared.sampling.append(_sampling(model, call, prompt, rendered.ids, notices))
        if purpose == "generate" and isinstance(prompt, Conversation):
            notices += model.replies.warnings(prompt, bool(prepared.sampling[-1].own_syntax))
        rendered.warnings += tuple(notices)
        if options.outlines and isinstance(prompt, Conversation):
            prefix = prepared.lookup.prefix if prepared.lookup else call.prefix
            prepared.outline = outline(model.renderer, prompt, rendered, call.sources, prefix)
    return prepared


def _render(
    model: ServedModel,
    prompt: Prompt,
    call: Call,
    options: PrepareOptions,
    check_length: bool,
) -> Rendered:
    sources = call.sources
    try:
        rendered = model.renderer.render_prompt(
            prompt,
            date=options.date,
            check_length=check_length,
            omit_media=options.omit_media,
            prefix=call.prefix,
            masked=call.reply.return_assistant_tokens_mask,
        )
    except RenderError as error:
        raise locate_error(error, sources) from None
    if sources.messages:
        rendered.warnings = tuple(locate_notice(notice, sources) for notice in rendered.warnings)
        if spans := rendered.message_spans:
            rendered.message_spans = [locate_span(span, sources) for span in spans]
    return rendered


def _render_to_fit(
    model: ServedModel, call: Call, options: PrepareOptions, context: int
) -> tuple[Rendered, bool]:
    """The Responses API's `truncation: "auto"`: whole turns go, from the oldest on.

    It bisects for the longest history that leaves room for a reply, or else takes the shortest.
    """
    (chat,), before = call.prompts, budget.spent()
    assert isinstance(chat, Conversation)
    roles = [message.role for message in chat.messages]

    def render_from(start: int) -> Rendered:
        # All instructions stay, and so does the request that the rest answers.
        kept = [i for i in range(start) if roles[i] in ("system", "developer")]
        kept += [i for i in range(start + 1) if roles[i] == "user"][-1:]
        kept = sorted({*kept, *range(start, len(roles))})
        budget.refund_to(before)
        shorter = dataclasses.replace(chat, messages=[chat.messages[i] for i in kept])
        sources = call.sources._replace(messages=[call.sources.messages[i] for i in kept])
        return _render(model, shorter, dataclasses.replace(call, sources=sources), options, False)

    best, asked = render_from(0), call.sampling.get("max_tokens")
    total = len(best.ids)
    most = context - max(1, min(asked, context // 2) if asked else context // 8)
    # A result stays with its call.
    starts = [i for i, role in enumerate(roles) if role in ("user", "assistant")][1:]
    if total > most and call.prefix is not None:  # The router's: a caller's own is never trimmed.
        budget.refund_to(before)
        return _render_to_fit(model, dataclasses.replace(call, prefix=None), options, context)
    while total > most and starts:
        middle = len(starts) // 2
        tried = render_from(starts[middle])
        fits = len(tried.ids) <= most
        if fits or len(best.ids) > most:
            best = tried
        starts = starts[:middle] if fits else starts[middle + 1 :]
    if (dropped := total - len(best.ids)) > 0:
        why = f"left out the oldest turns, {dropped} of {total} tokens, to fit the context"
        best.warnings += (Notice("truncated", why, "input"),)
    return best, dropped > 0


def _lowered(call: Call, prompt_tokens: int, context: int | None) -> list[Notice]:
    asked = call.sampling.get("max_tokens")
    if asked is None or context is None or prompt_tokens > context:
        return []
    if asked <= (left := max(context - prompt_tokens, 1)):
        return []
    why = f"the limit of {asked} output tokens was lowered to the {left} that fit"
    return [Notice("max_tokens_lowered", why, call.max_tokens_param or "max_tokens")]


def _sampling(
    model: ServedModel, call: Call, prompt: Prompt, ids: TokenIds, notices: list[Notice]
) -> SamplingParams:
    """The caller's fields over the model's defaults."""
    values, replies = {**model.renderer.sampling_defaults, **call.sampling}, model.replies
    limit = values.get("max_tokens")
    if (context := model.renderer.max_model_len) is not None:
        asked, left = call.sampling.get("max_tokens"), max(context - len(ids), 1)
        longest = model.renderer.longest_limit or context
        if asked is not None and asked > longest and call.max_tokens_param is not None:
            refuse(call.max_tokens_param, f"is {asked}, but the context holds {longest} tokens")
        limit = min(limit or left, left)
        if values.get("max_tokens"):
            values["max_tokens"] = limit
    if limit is not None and values.get("min_tokens", 0) > limit:
        refuse("min_tokens", f"must not exceed the limit of {limit} output tokens")
    if isinstance(prompt, Conversation):
        if replies.stop_token_ids and not values.get("ignore_eos"):
            stops = (*values.get("stop_token_ids", ()), *replies.stop_token_ids)
            values["stop_token_ids"] = tuple(dict.fromkeys(stops))
        parallel = call.reply.parallel_tool_calls
        try:
            constraint = replies.constraint(prompt, ids, parallel, notices)
        except RenderError as error:
            raise locate_error(error, call.sources) from None
        has_own = "structured_outputs" in values or "structured_outputs" in call.foreign_sampling
        # Such output must go on where a grammar would end it, or end where a grammar would not.
        runs_on = values.get("ignore_eos") or values.get("min_tokens")
        stops_apart = replies.grammars_forbid(call.sampling.get("stop_token_ids", ()))
        if constraint is not None or not (has_own or runs_on or stops_apart):
            values["own_syntax"] = replies.own_syntax(prompt, ids, parallel, notices)
        if constraint is not None:
            if has_own:
                refuse("structured_outputs", "cannot be combined with a format or a forced tool")
            values["structured_outputs"] = constraint
        elif (own := values.get("structured_outputs")) is not None:
            values["structured_outputs"] = replies.after_reasoning(own, ids)
    return SamplingParams(**values)
