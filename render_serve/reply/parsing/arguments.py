"""Builds JSON, by the tool's schema, from arguments that a model wrote in some other way."""

import re
from json.encoder import encode_basestring as quote

from render_serve.reply.parsing.events import CallWriter
from render_serve.reply.parsing.parameters import has_parameter, parameter_types, typed_json

# How long a value of uncertain type may grow before it has to be streamed.
_MAX_SCALAR, _MAX_CONTAINER = 64, 2048
_MAX_KEYS, _MAX_KEY = 64, 128  # That a call remembers.
_KEY = re.compile(r"[^<]*")
_NUMBER = re.compile(r"[\s:0-9.eE+-]*")
_OPENERS = {"}": "{", "]": "["}


class ArgumentWriter(CallWriter):
    def key(self, text: str) -> int:
        return self._collect(_KEY, text)

    def value(self, text: str) -> int:
        memory = self.memory
        shown = text if text.isascii() else text.translate(self._in_arguments)
        memory.last = shown[-1:]
        if memory.value == "undecided":
            memory.word += shown
            nests = not memory.types or "array" in memory.types or "object" in memory.types
            limit = _MAX_CONTAINER if nests else _MAX_SCALAR
            if len(memory.word) > limit:
                self._stream_value(nests and memory.word[:limit].lstrip().startswith(("[", "{")))
        else:
            self._write(quote(shown)[1:-1] if memory.value == "string" else shown)
        return len(text)

    def between_values(self, text: str) -> int:
        """What stands in JSON outside its strings, brackets and words."""
        if not _NUMBER.fullmatch(text):
            self.note("malformed_tool_call")
        memory = self.memory
        memory.keyed |= ":" in text
        if words := text.rstrip():
            memory.comma = words[-1] != ":"
        return self.json(text)

    def start_item(self) -> bool:
        self.memory.keyed = self.memory.comma = False
        return True

    def end_item(self) -> bool:
        self.memory.comma, self.memory.quoted = True, 0
        return True

    def close_bracket(self, bracket: str) -> bool:
        if not self.memory.brackets.endswith(_OPENERS[bracket]):
            self.note("malformed_tool_call")
        return self.pop()

    def keep_tag(self, step: int) -> bool:
        """The value opens or closes a tag of its own."""
        self.memory.quoted = max(self.memory.quoted + step, 0)
        return True

    def keep_quote(self) -> bool:
        self.memory.quoted = int(not self.memory.quoted)
        return self.mend()

    def awaits(self, key: str) -> bool:
        """Whether `key` is a parameter of the tool that the call has yet to set."""
        memory = self.memory
        return key not in memory.keys and has_parameter(self._tools.get(memory.name), key)

    def end_key(self) -> bool:
        memory = self.memory
        key = self.take_word().translate(self._in_arguments)
        self._write(f"{self._separator()}{quote(key)}: ")
        top = len(memory.brackets) == 1
        memory.types = parameter_types(self._tools.get(memory.name), key) if top else []
        memory.keyed = True
        if top and len(memory.keys) < _MAX_KEYS and len(key) <= _MAX_KEY:
            memory.keys.append(key)
        return True

    def end_any_key(self) -> bool:
        """Ends a key without quotes, or follows one that has gone out as a string."""
        if self.has_word():
            return self.end_key()
        memory = self.memory
        memory.types, memory.keyed, memory.comma = [], True, False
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
        self.memory.types = ["null", "string"] if self.memory.types == ["string"] else []
        return self.open_value()

    def open_string(self) -> bool:
        self.memory.value = "string"
        self._write(self._separator() + '"')
        return True

    def open_quoted(self) -> bool:
        """Begins a string, unless the schema rules that out: some templates quote every value."""
        memory = self.memory
        memory.word = ""
        other = len(memory.brackets) == 1 and memory.types and "string" not in memory.types
        return self.open_value() if other else self.open_string()

    def close_value(self) -> bool:
        memory = self.memory
        if memory.value == "undecided":
            self._write(typed_json(memory.word, memory.types))
        elif memory.value == "string":
            self._write('"')
        memory.value, memory.word, memory.last = "none", "", ""
        return self.end_item()

    def close_unopened(self) -> bool:
        """Ends a string whose first quote is missing."""
        word = self.take_word()
        return self.open_string() and bool(self.value(word)) and self.close_value()

    def end_scalar(self) -> bool:
        """Ends a value without quotes, if there is one."""
        memory = self.memory
        if word := self.take_word().translate(self._in_arguments):
            types = [*memory.types, "null"] if len(memory.brackets) == 1 else []
            self._write(self._separator() + typed_json(word, types))
            memory.comma = True
        memory.keyed = False
        return True

    def open_nested(self, bracket: str) -> bool:
        if not self.push(bracket):
            return False
        self._write(self._separator())
        return True

    def close_nested(self) -> bool:
        self.end_scalar()
        brackets = self.memory.brackets
        self._write("}" if len(brackets) == 1 or brackets.endswith("{") else "]")
        return self.pop()

    def give_up(self) -> str:
        memory = self.memory
        if memory.value == "undecided" and memory.word:
            self._stream_value(memory.types != [] and "string" not in memory.types)
        return super().give_up()

    def _stream_value(self, verbatim: bool) -> None:
        text, self.memory.word = self.memory.word, ""
        self.memory.value = "verbatim" if verbatim else "string"
        self._write(text if verbatim else quote(text)[:-1])

    def _separator(self) -> str:
        needed, self.memory.comma = self.memory.comma, False
        return ", " if needed else ""
