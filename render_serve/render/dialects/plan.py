"""Works out how a rendered prompt is sampled, and how its output is read."""

import dataclasses

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Notice, Prompt
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.sampling import SamplingParams
from render_serve.render.dialects.fields import INT64_MAX, refuse
from render_serve.render.dialects.sources import locate_error
from render_serve.render.output.reader import ReadOptions
from render_serve.render.output.reply_format import ReplyFormat
from render_serve.render.renderer import Renderer


def plan_sampling(
    call: Call,
    prompt: Prompt,
    ids: TokenIds,
    renderer: Renderer,
    replies: ReplyFormat,
    *,
    fill_context: bool = False,
) -> tuple[SamplingParams, list[Notice]]:
    """The caller's fields over the model's defaults.

    `fill_context` writes an open `max_tokens` as a number, as vLLM's render replies do.
    """
    values = {**renderer.sampling_defaults, **call.sampling}
    warnings = []
    if (context := renderer.max_model_len) is not None:
        asked, left = call.sampling.get("max_tokens"), max(context - len(ids), 1)
        if asked is not None and asked > left:
            if asked > context and call.max_tokens_param is not None:
                refuse(call.max_tokens_param, f"is {asked}, but the context holds {context} tokens")
            message = f"the limit of {asked} output tokens was lowered to the {left} that fit"
            warnings.append(Notice("max_tokens_lowered", message))
        if fill_context or values.get("max_tokens"):
            values["max_tokens"] = min(values.get("max_tokens") or left, left)
    if (limit := values.get("max_tokens")) is not None and values.get("min_tokens", 0) > limit:
        refuse("min_tokens", f"must not exceed the limit of {limit} output tokens")
    if isinstance(prompt, Conversation):
        if replies.stop_token_ids and not values.get("ignore_eos"):
            stops = (*values.get("stop_token_ids", ()), *replies.stop_token_ids)
            values["stop_token_ids"] = tuple(dict.fromkeys(stops))
        try:
            constraint = replies.constraint(prompt, ids, call.reply.parallel_tool_calls, warnings)
        except RenderError as error:
            raise locate_error(error, call.sources) from None
        if constraint is not None:
            if "structured_outputs" in values or "structured_outputs" in call.foreign_sampling:
                refuse("structured_outputs", "cannot be combined with a format or a forced tool")
            values["structured_outputs"] = constraint
        elif (own := values.get("structured_outputs")) is not None:
            values["structured_outputs"] = replies.after_reasoning(own, ids)
    return SamplingParams(**values), warnings


def nth_sampling(sampling: SamplingParams, i: int) -> SamplingParams:
    """For the `i`th of `n` sequences, which one seed would make all alike."""
    if i == 0 or sampling.seed is None:
        return sampling
    return dataclasses.replace(sampling, seed=(sampling.seed + i) % (INT64_MAX + 1))


def read_options(call: Call, prompt: Prompt | None) -> ReadOptions:
    options = ReadOptions(
        parse=False,
        stop=call.stop,
        min_tokens=call.sampling.get("min_tokens", 0),
        include_stop_str_in_output=call.reply.include_stop_str_in_output,
        skip_special_tokens=call.reply.skip_special_tokens,
    )
    if not isinstance(prompt, Conversation):
        return options
    return dataclasses.replace(
        options, parse=True, tools=prompt.tools, tool_choice=prompt.tool_choice
    )
