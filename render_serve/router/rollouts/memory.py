"""Finds the tokens that were sampled for a conversation's assistant messages, and keeps more."""

import datetime
import hashlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Conversation, Json, Message, ToolChoice
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import KeptPrefix, Segment
from render_serve.protocol.rollout import Rollout
from render_serve.render import deadline, turns
from render_serve.render.adapt import samples
from render_serve.router import metrics
from render_serve.router.rollouts.token_tree import TokenTree, Trail, Turn
from render_serve.router.rollouts.transcript import (
    Chain,
    Said,
    digest,
    extend,
    link,
    text_of,
    tools_digest,
    transcribe,
)

_SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}}


class SampledTokens:
    def __init__(self, max_bytes: int) -> None:
        self.tree = TokenTree(max_bytes)
        self._shown: dict[tuple[str, str], bool] = {}

    def describe(self) -> Json:
        tree = self.tree
        sizes = {"bytes": tree.bytes, "max_bytes": tree.max_bytes}
        return {"turns": tree.turns, "dropped_turns": tree.dropped, **sizes}

    def look_up(
        self, model: ServedModel, chat: Conversation, date: datetime.date | None
    ) -> "Lookup":
        tenant = digest(model.base, model.adapter, model.renderer.digest, chat.cache_salt)
        # Only a date that the caller states: a conversation goes on unbroken past midnight.
        settings = digest(date and date.isoformat(), *self._settings(model, chat))
        root = link(tenant, settings + tools_digest(chat.tools))
        lookup = Lookup(self.tree, chat, tenant, *transcribe(root, chat.messages))
        lookup.find()
        return lookup

    def _settings(self, model: ServedModel, chat: Conversation) -> Iterator[Any]:
        yield from (chat.documents, chat.chat_template, dict(chat.chat_template_kwargs))
        yield from (chat.reasoning_effort, chat.thinking, chat.add_special_tokens)
        # Agents change these two from turn to turn, and few prompts show them.
        choice, form, own = chat.tool_choice, chat.response_format, chat.chat_template is not None
        if choice.mode != "auto":
            sample = ToolChoice(choice.mode, choice.name and samples.TOOL["function"]["name"])
            if own or self._shows(model, choice.mode, tool_choice=sample):
                yield list(choice)
        if form and (own or self._shows(model, "format", response_format=_SCHEMA)):
            yield form

    def _shows(self, model: ServedModel, name: str, **setting: Any) -> bool:
        def write(**fields: Any) -> str | None:
            chat = Conversation(messages=[samples.ASK], tools=[samples.TOOL], **fields)
            return model.renderer.render_prompt(chat, date=samples.DATE, check_length=False).text

        if (shows := self._shown.get((model.base, name))) is None:
            try:
                shows = turns.apart(lambda: write() != write(**setting))
            except RenderError:
                return True
            self._shown[model.base, name] = shows
        return shows


@dataclass(eq=False)
class Lookup:
    tree: TokenTree
    chat: Conversation
    tenant: bytes
    said: Sequence[Said]
    chain: Chain
    prefix: KeptPrefix | None = None
    outcome: str = "first_turn"
    is_trimmed: bool = False
    _turn: Turn | None = None
    _covered = 0  # How many of `said` that turn stands for.
    _equals: Sequence[Turn] = ()  # Those that it was chosen from, if their tokens differ.
    _is_answered = False

    def find(self) -> None:
        """Takes the longest known start."""
        if self.chat.truncation is not None:
            self.outcome = "truncated"
            return
        # A prefill is the caller's own text, unless it is a reply that a limit cut short.
        last = len(self.said) - self._has_prefill
        for count in range(len(self.said), 0, -1):
            if best := self._best(count, continues=count > last):
                # Of replies that nothing tells apart, each is gone on from once before any twice.
                self._turn = next((t for t in reversed(best) if not t.claims), best[-1])
                self._covered, place = count, self.said[count - 1].place
                self.prefix = KeptPrefix(self._turn.all_segments(), place + 1)
                if any(turn.tokens != best[0].tokens for turn in best):
                    self._equals = best
                break
        if self._covered < last:
            self.outcome = self._why_missed(self.said[last - 1])
        elif self._covered:
            self.outcome = "ambiguous" if self._equals else "kept"

    @property
    def _has_prefill(self) -> bool:
        return self.chat.continue_final_message and self.chat.messages[-1].role == "assistant"

    def _best(self, count: int, continues: bool) -> list[Turn]:
        """The turns that could stand for the first `count` of `said`, the likeliest last."""
        if not (alike := self.tree.alike(self.said[count - 1].after)):
            return []
        if continues:
            text, marks = digest(text_of(self.chat.messages[-1])), self.said[-1].marks
            alike = [t for t in alike if t.open_text == text and t.trail.marks == marks]
        scores = {turn: s for turn in alike if (s := _distance(turn.trail, self.said, count))}
        # Reasoning that is absent rules out no turn: most clients drop it.
        least = min((renamed for renamed, _ in scores.values()), default=0)
        best = [turn for turn, (renamed, _) in scores.items() if renamed == least]
        return sorted(best, key=scores.__getitem__, reverse=True)

    def _why_missed(self, said: Said) -> str:
        if alike := self.tree.alike(said.after):
            if any(turn.trail.marks == said.marks for turn in alike):
                return "history_changed"
            is_sibling = all(turn.trail.marks.call_ids != said.marks.call_ids for turn in alike)
            return "unknown" if is_sibling and said.marks.has_own_ids else "edited"
        if self.tree.has_hint(said.before):
            return "edited"
        is_known = self.tree.has_hint(link(self.tenant, said.meaning))
        return "history_changed" if is_known else "unknown"

    def give_up(self, reason: str) -> None:
        self.prefix, self._turn, self._covered, self.outcome = None, None, 0, reason

    def claim(self) -> bool:
        if (turn := self._turn) is not None:
            if turn.claims and not all(other.claims for other in self._equals):
                return False
            turn.claims += 1
            self.tree.touch(turn)
        return True

    def release(self) -> None:
        if self._turn is not None and not self._is_answered:
            self._turn.claims -= 1

    def count(self) -> None:
        metrics.child(metrics.KEPT_PROMPTS, self.outcome).inc()

    def keep(self, rollout: Rollout, shown: Sequence[Message]) -> None:
        self._is_answered = True
        if self.chat.truncation is not None or self.is_trimmed:
            outcome = "truncated"
        elif not (self.chat.opens_reply or self._has_prefill):
            outcome = "no_turn"
        elif rollout.hides_call:
            outcome = "hidden_call"
        elif not (shown and rollout.output.token_ids):
            outcome = "empty"
        else:
            added = [self.tree.add(turn) for turn in self._turns(rollout, shown)]
            outcome = "stored" if any(added) else "too_large"
        metrics.child(metrics.KEPT_REPLIES, outcome).inc()

    def _turns(self, rollout: Rollout, shown: Sequence[Message]) -> Iterator[Turn]:
        """One for each form in which the reply may come back. They share their segments."""
        parent, output = self._turn, rollout.output
        segments = (*self._rendered(rollout), Segment(np.array(output.token_ids, np.uint32)))
        tokens = hashlib.sha256(parent.tokens if parent else b"")
        for segment in segments:
            tokens.update(segment.ids.tobytes())
        history = parent.trail if parent else None
        for said in self.said[self._covered :]:
            history = Trail(said.marks, False, history, said.wording)
        forms = [(self.chain, history, shown)]
        if self._has_prefill and history is not None:  # The two may come back as one message.
            joined = _joined(self.chat.messages[-1], shown[0])
            forms.append((Chain(self.said[-1].before, {}), history.earlier, [joined, *shown[1:]]))
        if isinstance(stop := output.stop_reason, str) and stop.strip():
            ending = Message("assistant", stop)  # Clients put it back, as for a closing tag.
            forms += [(c, t, [*m[:-1], _joined(m[-1], ending)]) for c, t, m in forms]
        for chain, trail, messages in forms:
            own = extend(chain, messages)[0]
            for said in own:
                trail = Trail(said.marks, not said.marks.has_own_ids, trail)
            assert trail is not None
            is_open = output.finish_reason == "length"
            yield Turn(
                key=own[-1].after,
                hints=(chain.digest, link(self.tenant, own[-1].meaning)),
                parent=parent,
                segments=segments,
                tokens=tokens.digest()[:16],
                trail=trail,
                new_marks=len(self.said) - self._covered + len(own),
                open_text=digest(text_of(messages[-1])) if is_open else None,
            )

    def _rendered(self, rollout: Rollout) -> Sequence[Segment]:
        """The part of the prompt that follows the prefix."""
        request, kept = rollout.request, self.prefix.segments if self.prefix else ()
        if all(map(operator.is_, kept, request.segments)):
            return request.segments[len(kept) :]
        return [Segment(request.token_ids[sum(len(segment.ids) for segment in kept) :].copy())]


def _distance(trail: Trail | None, said: Sequence[Said], count: int) -> tuple[int, int] | None:
    """How many messages have other call IDs, and how many lost reasoning. None if one conflicts."""
    deadline.expect(0)
    renamed = dropped = 0
    while trail is not None:
        count -= 1
        (kept, binds_ids, trail, wording), sent = trail, said[count].marks
        if wording not in (None, said[count].wording):
            return None
        if sent != kept:
            if sent.reasoning not in (None, kept.reasoning):
                return None
            if sent.call_ids != kept.call_ids and (binds_ids or sent.has_own_ids):
                return None
            renamed += sent.call_ids != kept.call_ids
            dropped += sent.reasoning != kept.reasoning
    return renamed, dropped


def _joined(first: Message, second: Message) -> Message:
    reasoning = (first.reasoning or "") + (second.reasoning or "")
    calls = first.tool_calls + second.tool_calls
    return Message("assistant", text_of(first) + text_of(second), calls, reasoning)
