"""Adds the sinks and actions that build JSON from arguments written in some other way."""

import re
from json.encoder import encode_basestring as quote

from render_serve.render.output.parsing.calls import CallWriter
from render_serve.render.output.parsing.values import parameter_types, typed_json

# How long a value of uncertain type may grow before it has to be streamed.
_MAX_SCALAR, _MAX_CONTAINER = 64, 2048
_KEY = re.compile(r"[^<\n]*")


class Writer(CallWriter):
    def key(self, text: str) -> int:
        return self._collect(_KEY, text)

    def value(self, text: str) -> int:
        memory = self.memory
        shown = text if text.isascii() else text.translate(self._in_arguments)
        if memory.value == "undecided":
            memory.word += shown
            nests = not memory.types or "array" in memory.types or "object" in memory.types
            limit = _MAX_CONTAINER if nests else _MAX_SCALAR
            if len(memory.word) > limit:
                self._stream_value(nests and memory.word[:limit].lstrip().startswith(("[", "{")))
        else:
            self._write(quote(shown)[1:-1] if memory.value == "string" else shown)
        return len(text)

    def end_key(self) -> bool:
        memory = self.memory
        key = self._take_word().translate(self._in_arguments)
        self._write(f"{self._separator()}{quote(key)}: ")
        top = memory.depth == 1
        memory.types = parameter_types(self._tools.get(memory.name), key) if top else []
        return True

    def end_any_key(self) -> bool:
        """Ends a key without quotes, or follows one that has gone out as a string."""
        if self.has_word():
            return self.end_key()
        self.memory.comma = False
        self._write(": ")
        return True

    def has_word(self) -> bool:
        return bool(self.memory.word.strip())

    def open_value(self) -> bool:
        """Begins a value whose type only the schema can tell."""
        if self.memory.types == ["string"]:
            return self.open_string()
        self.memory.value = "undecided"
        return True

    def open_json(self) -> bool:
        """Begins a value that the model says is no string."""
        self.memory.types = []
        return self.open_value()

    def open_string(self) -> bool:
        self.memory.value = "string"
        self._write(self._separator() + '"')
        return True

    def open_quoted(self) -> bool:
        """Begins a string, unless the schema rules that out: some templates quote every value."""
        memory = self.memory
        if self.has_word():
            return False
        memory.word = ""
        other = memory.depth == 1 and memory.types and "string" not in memory.types
        return self.open_value() if other else self.open_string()

    def close_value(self) -> bool:
        memory = self.memory
        if memory.value == "undecided":
            self._write(typed_json(memory.word, memory.types))
        elif memory.value == "string":
            self._write('"')
        memory.value, memory.word, memory.comma = "none", "", True
        return True

    def end_scalar(self) -> bool:
        """Ends a value without quotes, if there is one."""
        if word := self._take_word():
            self._write(self._separator() + typed_json(word.translate(self._in_arguments), []))
            self.memory.comma = True
        return True

    def open_nested(self) -> bool:
        if self.has_word() or not self.push():
            return False
        self._write(self._separator())
        return True

    def close_nested(self) -> bool:
        self.end_scalar()
        self.memory.comma = True
        return self.pop()

    def close_parenthesis(self) -> bool:
        """Ends a tuple, or the call."""
        self.close_nested()
        self._write("]" if self.memory.depth > 0 else "}")
        return True

    def give_up(self) -> None:
        memory = self.memory
        if memory.value == "undecided" and memory.word:
            self._stream_value(memory.types != [] and "string" not in memory.types)
        super().give_up()

    def _stream_value(self, verbatim: bool) -> None:
        text, self.memory.word = self.memory.word, ""
        self.memory.value = "verbatim" if verbatim else "string"
        self._write(text if verbatim else quote(text)[:-1])

    def _separator(self) -> str:
        needed, self.memory.comma = self.memory.comma, False
        return ", " if needed else ""
