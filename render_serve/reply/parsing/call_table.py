"""Makes the states that read calls from a format's syntax, with room for a model's slips.

calls       among the markers that open, separate and close calls
header.N    in a call's name or ID
after       past the last marker
debris      in the rest of a call that broke
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial

from render_serve.reply.parsing.argument_syntax import (
    gap,
    json_arguments,
    literal_arguments,
    tagged_arguments,
)
from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.call_objects import Keys, call_object, object_keys
from render_serve.reply.parsing.families import CallFormat
from render_serve.reply.parsing.frames import Frame, respelled
from render_serve.reply.parsing.lookahead import END, Ahead, any_of
from render_serve.reply.parsing.parser import Action, Edge, State, Table, go
from render_serve.reply.parsing.syntax import ID, NAME, Literals, Tags, is_tag
from render_serve.reply.parsing.value_ends import Surroundings, followed_by

# What models of any family put around a call when they forget their own markers.
_FOREIGN = ("<tool_call>", "<tool_calls>", "<function_call>", "<function_calls>", "<tools>")
_FENCE = "```"
_FENCES = [_FENCE + language for language in ("", "json", "xml", "python", "tool_call")]
# Only a keyword or an empty list shows a call: positional arguments have no JSON form.
_KEYWORD = r"\s*(?:\)|[\w.$@/-]++\s*[=:])"

Edges = dict[str, Edge]


def _before(edges: Mapping[str, Edge], *actions: Action) -> Edges:
    return {marker: edge.after(*actions) for marker, edge in edges.items()}


def _tags(edges: Mapping[str, Edge]) -> Edges:
    return {marker: edge for marker, edge in edges.items() if is_tag(marker)}


def _end_tags(tags: Iterable[str]) -> list[str]:
    return [f"</{tag[1:]}" for tag in tags if re.fullmatch(r"<\w+>", tag)]


class CallTable:
    def __init__(self, call_format: CallFormat) -> None:
        self._frame = frame = Frame(call_format.reads or call_format.syntax)
        self._keys = frame.keys or Keys()
        self._opening, self._closing = _opening(frame, call_format), _closing(frame, call_format)
        self._around = self._surroundings()
        # What ends a call that lacks its last bracket.
        fenced = {marker: self._closing[marker] for marker in frame.tail if marker == _FENCE}
        self._breaks = _before(_tags(self._closing) | fenced, W.end_call)
        self._breaks |= _before(_tags(self._opening), W.mend, W.end_call)
        self._breaks[END] = go("after", W.mend, W.end_call)
        slip = () if object_keys(call_format.syntax.form) else (W.mend,)
        self._as_object = {"{": go("call", *slip), "[": go("calls")}

        usual = {frame.first, *call_format.wrappers}
        openers = {m: e if m in usual else e.after(W.mend) for m, e in self._opening.items()}
        is_own = {m for m in openers if is_tag(m) or (m in usual and len(m) > 2)}
        # Markers that begin a call anywhere, between sentences, and at the start of the answer.
        self.marked = {m: openers[m].after(W.open_marked).when(_may_open) for m in is_own}
        bare = dict.fromkeys(_FOREIGN, go("calls", W.mend))
        bare["{"] = go("call") if frame.first == "{" else go("call", W.mend)
        bare |= {marker: openers[marker] for marker in ("[", frame.first) if marker in openers}
        self.unmarked = _before({m: bare[m] for m in bare.keys() - is_own}, W.open_doubtful)
        only_first = dict.fromkeys(_FENCES, go("calls", W.open_doubtful, W.mend))
        # With no marker before it, an answer that is a call begins with the tool's name.
        self.unopened = go("header.0", W.open_doubtful, W.mend) if frame.header else None
        only_first |= {frame.prefix: self.unopened} if self.unopened else {}
        self.first = only_first | self.unmarked | self.marked
        if frame.first in self.unmarked:
            self.first[frame.first] = bare[frame.first].after(W.open_bare)

        self.table = call_object("call", self._keys, "calls", self._breaks, self._around)
        self.table |= self._header() if frame.header else {}
        self.table |= self._between_calls(only_first)
        markup = {m for state in self.table.values() for m in _tags(state.edges) if m == m.strip()}
        debris = dict.fromkeys(markup, go("debris"))
        debris |= {
            m: go("content", W.cut) for m, e in _tags(self._closing).items() if e.to == "after"
        }
        debris |= {marker: self.marked[marker] for marker in usual & is_own}
        self.table["debris"] = State(W.content, debris, "content")

    def _surroundings(self) -> Surroundings:
        frame = self._frame
        openers, after_name = any_of([*self._opening, *_FOREIGN]), any_of(frame.after_name)
        start = rf"(?:[\w.:/-]++\s*{after_name}|\[?\s*\{{{self._keys.first})"
        next_call = rf"(?:{openers}\s*)++{start}"
        if isinstance(frame.arguments, Tags):  # Its opener may be missing.
            inside = any_of([frame.arguments.key.strip(), *frame.tail[:1]])
            next_call += rf"|[\w.:/-]++{after_name}?\s*{inside}"
        elif frame.arguments and not frame.head:
            next_call += rf"|[\w.-]++\({_KEYWORD}"
        return Surroundings(any_of(self._closing), next_call, after_name)

    def _between_calls(self, only_first: Edges) -> Table:
        frame = self._frame
        among = _before(self._closing, W.after_call) | _before(self._opening, W.no_echo)
        # Stray words can be told from an answer only where a tag of the call must follow them.
        has_section = sum(map(is_tag, frame.opening)) > 1
        among = _before(among, W.drop_noise if has_section else W.no_word)
        # They are the call's name if only the marker before it is missing.
        named = dict(self.table["header.0"].edges) if frame.header else {}
        named = {m: edge for m, edge in named.items() if is_tag(m) or m in frame.header[0][1]}
        named = _before({m: edge for m, edge in named.items() if m not in among}, W.mend)
        unclosed = go("after", _note_unclosed).when(_is_between_calls)
        fence = go("after", W.after_call).when(_closes_fence)
        edges = {_FENCE: fence, **_before(self._as_object, W.no_word), **named, **among}
        # A call that was in doubt is read again from `after`, and may begin as only an answer can.
        after = _before(only_first, _is_read_again) | self.unmarked | self.marked
        after[_FENCE] = fence._replace(otherwise=after[_FENCE])
        closed = dict.fromkeys([*_tags(self._closing), *frame.final], go("after", W.after_call))
        edges |= {END: unclosed} if frame.final else {}
        is_led = frame.head or frame.between or not frame.header  # Else a name follows a call.
        sink = W.noise if has_section or named else W.space
        return {
            "calls": State(sink, edges, None, None if is_led else go("header.0")),
            "after": State(
                W.space, closed | after, None, self.unopened and self.unopened.after(_is_read_again)
            ),
        }

    def _header(self) -> Table:
        """From a call's first slot to its end. Any later marker may come early."""
        frame = self._frame
        table, arguments = self._arguments()
        ends = _before(_tags(self._closing), W.open_arguments, W.close_arguments, W.end_call)
        later = ends | arguments
        table[f"header.{len(frame.header)}"] = gap({**later, END: self._breaks[END]})
        end_name = partial(W.end_name, prefix=frame.prefix, numbered=frame.numbered)
        slot_ends: dict[str, Action] = {NAME: end_name, ID: W.end_id}
        for at, (slot, markers) in reversed(list(enumerate(frame.header))):
            later = later | dict.fromkeys(markers, go(f"header.{at}.rest"))
            later |= dict.fromkeys(markers[-1:], go(f"header.{at + 1}"))
            table[f"header.{at}.rest"] = gap(later)
            edges = _before(later, slot_ends.get(slot, W.skip_id))
            for marker, edge in self._as_object.items() if at == 0 else ():
                edges[marker] = edge.when(lambda writer, _: writer.no_word(), edges.get(marker))
            table[f"header.{at}"] = State(W.name if slot == NAME else W.id, edges)
        return table

    def _arguments(self) -> tuple[Table, Edges]:
        """Their states, and the markers that open them."""
        frame, breaks, around = self._frame, self._breaks, self._around
        then = go("calls", W.end_call)
        if frame.keys is not None:
            return {}, {"{": go("call")}
        if isinstance(literals := frame.arguments, Literals):
            opens = {b: go("literal", partial(W.open_arguments, bracket=b)) for b in "({"}
            opens = {b: e if b in literals.brackets else e.after(W.mend) for b, e in opens.items()}
            opens["("] = opens["("].when(followed_by(_KEYWORD))
            return literal_arguments(literals, then, breaks, around), opens
        table, opens = json_arguments("json", then, breaks, around), {"{": go("json")}
        if isinstance(tags := frame.arguments, Tags):
            ends = breaks | _before({m: self._closing[m] for m in frame.tail}, W.end_call)
            table |= tagged_arguments(tags, "".join(frame.head[-1:]), frame.tail, ends, around)
            opens = {"{": go("json", W.mend), tags.key.strip(): go("key")}
        return table, _before(opens, W.open_arguments)


def _opening(frame: Frame, call_format: CallFormat) -> Edges:
    edges = dict.fromkeys([*call_format.wrappers, *frame.opening], go("calls"))
    if frame.header:
        edges |= dict.fromkeys(frame.opening[-1:], go("header.0"))
    others = {m: edges[frame.first].after(W.mend) for m in respelled(frame.opening[:1])}
    return others | edges


def _closing(frame: Frame, call_format: CallFormat) -> Edges:
    others = [*respelled(frame.final), *_end_tags(call_format.wrappers + _FOREIGN)]
    edges = dict.fromkeys([*others, *call_format.closers], go("after"))
    nested = "}" if frame.keys and frame.keys.nested else ""
    listed = "" if frame.arguments else ",;]"
    edges |= dict.fromkeys([*listed, *nested, *frame.closing], go("calls"))
    edges |= dict.fromkeys(frame.final, go("after"))
    if frame.header and not frame.head:
        edges |= dict.fromkeys(frame.between[-1:], go("header.0"))
    return edges


def _may_open(_: W, ahead: Ahead) -> bool:
    is_index = ahead.marker.endswith("[") and not (is_tag(ahead.marker) or ahead.is_token)
    return not (ahead.has(r"""[\w'"]""") if is_index else ahead.begins_sentence())


def _closes_fence(writer: W, _: Ahead) -> bool:
    """A fence may wrap a whole answer. One that prose has opened holds a quotation."""
    memory = writer.memory
    return memory.after_call and (writer.trusts or memory.held.startswith(_FENCE))


def _is_read_again(writer: W) -> bool:
    return writer.trusts


def _is_between_calls(writer: W, _: Ahead) -> bool:
    return writer.memory.after_call and not writer.memory.held.strip()


def _note_unclosed(writer: W) -> bool:
    return writer.note("tool_call_mended")


def call_list() -> Table:
    """The list that a constrained model of any family may answer with. Starts at `list`."""
    ends = dict.fromkeys(",]", go("list", W.after_call))
    table = call_object("list.call", Keys(), "list", {}, Surroundings())
    return table | {"list": gap({**ends, "{": go("list.call")})}
