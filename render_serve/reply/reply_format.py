"""How one model writes its replies: what the routes need to know for the way back."""

import sys
from collections.abc import Iterable

import msgspec

from render_serve.protocol.conversation import Conversation, Json, Notice
from render_serve.protocol.engine import NOT_STRICT, StructuredOutputs
from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget, turns
from render_serve.render.renderer import PromptRenderer
from render_serve.reply import constraints
from render_serve.reply.detection import choose_parsers
from render_serve.reply.detokenizer import Vocabulary
from render_serve.reply.grammars.turn import TurnWriter
from render_serve.reply.own_syntax import OwnSyntax, own_syntax
from render_serve.reply.parsing import families
from render_serve.reply.parsing.reply_table import Opening
from render_serve.reply.readers import Readers

_UNFORCED = ("auto", "none")
_NO_PARSER = Notice(
    "no_tool_call_parser",
    "This model's format for tool calls is not known, so they may come back as content: "
    "start the server with --tool-call-parser.",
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
        # A row of messages ends on its own stop tokens, even where calls are not read.
        framing = families.MESSAGE_CALLS.get(self._reasoning, calls) if self._reasoning else calls
        stop_tokens = framing.stop_tokens if framing else ()
        # What ends a turn, beyond the model's EOS.
        self.stop_token_ids: tuple[int, ...] = tuple(
            vocabulary.added_ids[token] for token in stop_tokens if token in vocabulary.added_ids
        )
        readers = Readers(vocabulary, choice, self._calls_off)
        self.reader, self._openings = readers.reader, readers.openings
        self._ends = {*renderer.eos_token_ids, *self.stop_token_ids}
        self._turns = None
        if calls and not choice.faults:
            self._turns = TurnWriter(vocabulary, choice, self._ends)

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
        if conversation.response_format is None and conversation.tool_choice.mode in _UNFORCED:
            return None

        def work() -> tuple[Json | None, set[str]]:
            loosened: set[str] = set()
            schema = constraints.answer_schema(conversation, parallel_calls, loosened)
            turns.hold(budget.json_cost(msgspec.json.encode(schema)) if turns.current.get() else 0)
            return schema, loosened

        schema, loosened = turns.once("schema", _asked(conversation, parallel_calls), work)
        if loosened and notices is not None:
            notices.append(_loosened(loosened))
        if schema is None:
            return None
        return self.after_reasoning(constraints.of_schema(schema), prompt_ids)

    def own_syntax(
        self,
        conversation: Conversation,
        prompt_ids: TokenIds,
        parallel_calls: bool = True,
        notices: list[Notice] | None = None,
    ) -> StructuredOutputs | None:
        """What `constraint` says, with calls as the model writes them. It enforces `strict` too.

        Call `constraint` first, which refuses what is invalid. None if there is no such grammar.
        """
        writer, mode = self._turns, conversation.tool_choice.mode
        if writer is None or mode == "none" or not conversation.opens_reply:
            return None
        is_free = mode == "auto" and not constraints.has_format(conversation)
        if is_free and not constraints.has_strict_tool(conversation):
            return None
        opening = self._opening(prompt_ids)

        def work() -> OwnSyntax | None:
            if found := own_syntax(writer, conversation, parallel_calls, opening):
                texts = (found.constraint.grammar, found.constraint.structural_tag)
                turns.hold(sum(map(sys.getsizeof, texts)))
            return found

        found = turns.once("own syntax", (opening, _asked(conversation, parallel_calls)), work)
        if found and notices is not None:
            notices += [_loosened(found.loosened)] if found.loosened else []
            if found.skipped:
                why = f"No grammar can be made of the schema of: {', '.join(found.skipped)[:200]}."
                notices.append(Notice(NOT_STRICT.code, why, "tools"))
        return found.constraint if found else None

    def grammars_forbid(self, stop_token_ids: Iterable[int]) -> bool:
        """Whether one is a special token that ends no turn, which free text cannot hold."""
        special = self._vocabulary.special
        return any(token in special and token not in self._ends for token in stop_token_ids)

    def after_reasoning(self, answer: StructuredOutputs, prompt_ids: TokenIds) -> StructuredOutputs:
        """A constraint that binds the answer alone."""
        opening, tokens = self._opening(prompt_ids), self._vocabulary.added_ids
        return constraints.after_reasoning(answer, self._reasoning, opening, tokens)

    def warnings(self, conversation: Conversation, has_grammar: bool = False) -> tuple[Notice, ...]:
        """What to tell a caller who asks for a reply. `has_grammar` is of `own_syntax`."""
        free_to_call = conversation.tools and conversation.tool_choice.mode == "auto"
        unknown = self.tool_call_parser is None and not self._calls_off
        notices = (_NO_PARSER,) if free_to_call and unknown else ()
        unconstrained = free_to_call and not (has_grammar or constraints.has_format(conversation))
        if unconstrained and constraints.has_strict_tool(conversation):
            return (*notices, NOT_STRICT)
        return notices

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, as logprobs report it."""
        return self._vocabulary.inner_piece(token_id)

    def _opening(self, prompt_ids: TokenIds) -> Opening:
        opening = self._openings.find(prompt_ids)
        return "answer" if opening == "start" and not self._choice.expects_reasoning else opening


def _asked(conversation: Conversation, parallel_calls: bool) -> tuple[object, ...]:
    """All of a request that its constraints are made of."""
    choice = conversation.tool_choice
    return (
        conversation.tools,
        choice.mode,
        choice.name,
        conversation.response_format,
        parallel_calls,
    )


def _loosened(keywords: set[str]) -> Notice:
    why = f"Not enforced in the tools' schemas: {', '.join(sorted(keywords))}."
    return Notice("tool_schema_loosened", why, "tools")
