"""Tells where a value ends: at a closing tag or quote that structure follows, and at no other."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.lookahead import (
    END,
    ENDINGS,
    MAX_AHEAD,
    MAX_FAR,
    STOPPED,
    Ahead,
    any_of,
)
from render_serve.reply.parsing.parser import Guard

_ENDING = f"[{ENDINGS}]"
_PADDING = r"[\s,]{1024}"  # Too long to see what follows it.
_QUOTE = re.compile(r'(?<!\\)"')
_QUOTES = ("``", "''", '""', "()")
_JSON_KEY = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')\s*:"""


class Surroundings(NamedTuple):
    """Patterns for what stands around a format's arguments."""

    closer: str = any_of(())  # Any marker that closes or separates calls.
    next_call: str = any_of(())  # From a call's first marker to past its name.
    after_name: str = any_of(())

    @property
    def finish(self) -> str:
        """Closers, and then the next call or the reply's end."""
        return rf"(?:\s*{self.closer})*+\s*(?:{_ENDING}|{self.next_call})"


def followed_by(pattern: str) -> Guard:
    return lambda _, ahead: ahead.has(pattern)


@dataclass(frozen=True, slots=True)
class TagEnds:
    """A value may quote whole calls. So where it has opened a tag, the rest must balance."""

    key: str  # These are patterns: before a key, after it, and after a value.
    value: str
    end: str
    call: str  # Before a call's name, and after its arguments.
    call_end: str
    around: Surroundings

    @property
    def rest_of_key(self) -> str:
        return rf"([^<\n]{{0,128}}?)\s*{self.value}"

    @property
    def rest_of_call(self) -> str:
        return rf"(?=[\w.:/-]++\s*{self.around.after_name})"

    def at_closer(self, writer: ArgumentWriter, ahead: Ahead) -> bool:
        memory = writer.memory
        quotes, quotes_call = memory.quoted > 0, memory.quoted > 1
        if quotes_call and memory.doubt != "none":
            return False  # What began as a mention has run on into a call.
        if ahead.has(rf"(?:\s*{self.around.closer})*+\s*{END if quotes else _ENDING}"):
            return True
        key = ahead.match(rf"\s*{self.key}{self.rest_of_key}")
        is_structure = key is not None or ahead.has(self.around.finish)
        if not quotes:
            if is_structure:
                return True
            if unopened := ahead.match(rf"\s*([\w.-]+){self.value}"):
                return writer.awaits(unopened[1])
        # What is left to tell apart is a call with text after it, and a quoted call.
        if not (is_structure or ahead.has(rf"\s*{self.around.closer}")):
            return False
        stray = self._stray(ahead, 1)
        if stray is None:
            # A far look holds the stream up, so the inner tags of a quoted call get none.
            is_awaited = key is not None and writer.awaits(key[1].strip())
            if not quotes_call or (is_awaited if key else is_structure):
                stray = self._stray(ahead, 1, MAX_FAR)
            if stray is None:
                return is_awaited and not quotes_call
        return stray is False and ahead.text[-1] in (END if quotes else END + STOPPED)

    def at_key(self, writer: ArgumentWriter, ahead: Ahead) -> bool:
        """The value's closer is missing, if this is where the tool's next parameter would be."""
        memory = writer.memory
        before = "\n" if ahead.marker[0] == "\n" else memory.last
        in_json = memory.word.startswith(("[", "{")) and len(_QUOTE.findall(memory.word)) % 2
        key = (
            None
            if memory.quoted or in_json or before == " "
            else ahead.match(self.rest_of_key + "(.)")
        )
        if key is None or before + key[2] in _QUOTES or not writer.awaits(key[1].strip()):
            return False
        closed = rf"(?:(?!{self.key}).)*?{self.end}\s*(?:{self.key}|{self.around.closer})"
        return self._stray(ahead, 2) is False and ahead.has(closed)

    def at_call_end(self, rest: str) -> Guard:
        """As `at_key`, for the first of the markers that end a call. `rest` is the others."""
        pattern = rest + self.around.finish
        return lambda writer, ahead: (
            not writer.memory.quoted
            and ahead.has(pattern)
            and self._stray(ahead, 0) is False
            and ahead.text[-1] == END
        )

    def _stray(self, ahead: Ahead, depth: int, chars: int = MAX_AHEAD) -> bool | None:
        opener = f"{self.key}{self.rest_of_key}|{self.call}{self.rest_of_call}"
        return ahead.stray(opener, f"{self.end}|{self.call_end}", depth, chars)


def _balanced(writer: ArgumentWriter, ahead: Ahead) -> bool:
    """After one quote that was text, the next is its partner unless the rest needs it."""
    return not writer.memory.quoted or ahead.odd() is False


def json_string_ends(around: Surroundings) -> Guard:
    """Always true in valid JSON."""
    finish = rf"[\s\]}}]*+{around.finish}"
    in_object = rf"""\s*(?:,\s*{_JSON_KEY}|(?:,\s*)?\}}[^"'\\]|,?{finish}|,\s*{_KEY_AT_CUT})"""
    in_array = rf"""\s*(?:,|\][^"'\\]|{finish})"""
    in_object, in_array = f"{_PADDING}|{in_object}", f"{_PADDING}|{in_array}"

    def guard(writer: ArgumentWriter, ahead: Ahead) -> bool:
        memory = writer.memory
        is_item = memory.brackets.endswith("[")
        if not (is_item or memory.keyed):
            return True
        return ahead.has(in_array if is_item else in_object) and _balanced(writer, ahead)

    return guard


# A key that the reply's end cuts short, or that is too long to see the end of.
_KEY_AT_CUT = rf'"(?:[^"]*+(?<={_ENDING})|[^"]*+"\s*{_ENDING}|[^"]{{1024}})'


def lacks_comma(writer: ArgumentWriter, ahead: Ahead) -> bool:
    memory = writer.memory
    return memory.brackets.endswith("{") and not memory.quoted and ahead.has(r'\s+"[\w-]+"\s*:')


def literal_string_ends(quote: str, quotes: list[str], around: Surroundings) -> Guard:
    other = any_of(quotes)
    # Where a token is the quote, keys have none, whatever characters they hold.
    bare = r"[\w.$@/ -]++" if len(quote) == 1 else rf"(?:(?!{other})[^\n,:=]){{1,128}}+"
    key = rf"\s*,\s*(?:(?:{other}.{{0,128}}?{other}|{bare})\s*[=:]|[^,]{{0,64}}?{_ENDING})"
    closing = rf"\s*(?:,\s*)?[\])}}]\s*(?:[,\])}}]|{_ENDING})"
    last = r"\s*(?:,\s*)?[)}]"
    patterns = {"{": f"{key}|{closing}", "[": rf"\s*,|{closing}", "(": rf"\s*,|{closing}"}

    def guard(writer: ArgumentWriter, ahead: Ahead) -> bool:
        memory = writer.memory
        is_top, bracket = len(memory.brackets) == 1, memory.brackets[-1:]
        if ahead.has(rf"\s*{_ENDING}"):
            return True
        if (is_top or bracket == "{") and not memory.keyed:
            return ahead.has(r"\s*[=:]")
        if not is_top:
            return ahead.has(patterns.get(bracket, key)) and _balanced(writer, ahead)
        if ahead.has(f"{key}|(?:{last})?{around.finish}"):
            return _balanced(writer, ahead)
        # Text follows the call, or the value quotes a call's end. Apostrophes tell nothing.
        return ahead.has(rf"{last}\s*{around.closer}") and (
            not memory.quoted if len(quote) == 1 else ahead.odd(MAX_FAR) is False
        )

    return guard
