"""How one model writes its replies: what the routes need to know for the way back."""

from render_serve.protocol.conversation import Conversation, Notice
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.rendered import TokenIds
from render_serve.render.renderer import PromptRenderer
from render_serve.reply import constraints
from render_serve.reply.detection import choose_parsers
from render_serve.reply.detokenizer import Vocabulary
from render_serve.reply.openings import OpeningFinder
from render_serve.reply.parsing import families
from render_serve.reply.readers import Readers

_NO_PARSER = Notice(
    "no_tool_call_parser",
    "This model's format for tool calls is not known, so they may come back as content: "
    "start the server with --tool-call-parser.",
    "tools",
)
_NOT_STRICT = Notice(
    "strict_not_enforced",
    "A strict tool's schema is enforced only if tool_choice forces a call or a format is set.",
    "tools",
)


class ReplyFormat:
    """Built once for a renderer."""

    def __init__(self, renderer: PromptRenderer) -> None:
        self._vocabulary = vocabulary = Vocabulary(renderer.tokenizer)
        self._choice = choice = choose_parsers(renderer)
        self.tool_call_parser, self.reasoning_parser = choice.calls, choice.reasoning
        self.faults = choice.faults
        calls, self._reasoning = choice.call_format, choice.reasoning_format
        self._calls_off = renderer.options.tool_call_parser == "none"
        stop_tokens = calls.stop_tokens if calls else ()
        if self._reasoning is families.HARMONY_REASONING:
            stop_tokens = families.HARMONY_CALLS.stop_tokens
        # What ends a turn, beyond the model's EOS.
        self.stop_token_ids: tuple[int, ...] = tuple(
            vocabulary.added_ids[token] for token in stop_tokens if token in vocabulary.added_ids
        )
        self.reader = Readers(vocabulary, choice, self._calls_off).reader
        self._openings = OpeningFinder(vocabulary, self._reasoning)

    def reasoning_ended(self, prompt_ids: TokenIds) -> bool | None:
        """Whether the prompt has closed the reasoning. None without a reasoning parser."""
        if self._reasoning is None:
            return None
        return self._openings.find(prompt_ids) in ("answer", "content")

    def constraint(
        self,
        conversation: Conversation,
        prompt_ids: TokenIds,
        parallel_calls: bool = True,
        notices: list[Notice] | None = None,
    ) -> StructuredOutputs | None:
        """What enforces `tool_choice` and `response_format`. Raises `RenderError` if none can.

        What it leaves unenforced is added to `notices`.
        """
        loosened: set[str] = set()
        schema = constraints.answer_schema(conversation, parallel_calls, loosened)
        if loosened and notices is not None:
            why = f"Not enforced in the tools' schemas: {', '.join(sorted(loosened))}."
            notices.append(Notice("tool_schema_loosened", why, "tools"))
        if schema is None:
            return None
        return self.after_reasoning(constraints.of_schema(schema), prompt_ids)

    def after_reasoning(self, answer: StructuredOutputs, prompt_ids: TokenIds) -> StructuredOutputs:
        """A constraint that binds the answer alone."""
        opening = self._openings.find(prompt_ids)
        if opening == "start" and not self._choice.expects_reasoning:
            opening = "answer"
        tokens = self._vocabulary.added_ids
        return constraints.after_reasoning(answer, self._reasoning, opening, tokens)

    def warnings(self, conversation: Conversation) -> tuple[Notice, ...]:
        """What to tell a caller who asks for a reply to `conversation`."""
        free_to_call = conversation.tools and conversation.tool_choice.mode == "auto"
        unknown = self.tool_call_parser is None and not self._calls_off
        notices = (_NO_PARSER,) if free_to_call and unknown else ()
        functions = map(constraints.function_of, conversation.tools)
        unconstrained = free_to_call and conversation.response_format is None
        if unconstrained and any(function.get("strict") for function in functions):
            return (*notices, _NOT_STRICT)
        return notices

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, as logprobs report it."""
        return self._vocabulary.inner_piece(token_id)
