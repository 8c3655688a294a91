"""Tiny models that write in any family's format, and replies put together from their events."""

import functools
import json
import re
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.reply import ArgumentsDelta, CallStart, ContentDelta, ReasoningDelta
from render_serve.render.encoding.byte_level import CHAR_OF_BYTE
from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.events import ParserState
from render_serve.reply.parsing.families import CALL_FORMATS, REASONING_FORMATS
from render_serve.reply.parsing.lookahead import END
from render_serve.reply.parsing.parser import Parser, compile_table
from render_serve.reply.parsing.reply_table import reply_table
from render_serve.reply.reply_format import ReplyFormat

NO_PROMPT = np.array([], dtype=np.uint32)
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eos|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TOKEN = re.compile(r"<\|[^<>\s]+>|<\w+\|>|<｜[^<>\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]")

SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": kind, "description": "A value."}
        for name, kind in {
            "text": "string",
            "count": "integer",
            "ratio": "number",
            "flag": "boolean",
            "tags": "array",
            "more": "object",
        }.items()
    },
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": SCHEMA}}
    for name in ("find", "find_json")
]


class Reply(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()  # Each is a name and the arguments' text.

    def parsed(self):
        return self._replace(calls=tuple((name, json.loads(text)) for name, text in self.calls))


def collect(events):
    """Also checks that the events are in an order that a dialect can write."""
    content = reasoning = ""
    calls, call_open = [], False
    for event in events:
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
            call_open = True
            continue
        assert event.text.encode()
        if isinstance(event, ArgumentsDelta):
            assert call_open
            assert event.index == len(calls) - 1
            calls[-1][1] += event.text
        else:
            call_open = False
            content += event.text if isinstance(event, ContentDelta) else ""
            reasoning += event.text if isinstance(event, ReasoningDelta) else ""
    return Reply(content, reasoning, tuple(map(tuple, calls)))


@functools.cache
def machine(calls, reasoning, allowed="any"):
    table = reply_table(REASONING_FORMATS.get(reasoning), CALL_FORMATS.get(calls), allowed)
    return compile_table(table)


def new_parser(calls, reasoning=None, allowed="any"):
    tools = {tool["function"]["name"]: SCHEMA for tool in TOOLS}
    return Parser(
        machine(calls, reasoning, allowed), ArgumentWriter(ParserState("start"), tools, {}, {})
    )


def parse(pieces, calls, reasoning=None, allowed="any", ending=END):
    """Runs the parser alone, on one text or on a list of pieces."""
    parser = new_parser(calls, reasoning, allowed)
    pieces = [pieces] if isinstance(pieces, str) else pieces
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(ending)
    return collect(events)


def every_way(text, *formats):
    """The reply, which must not depend on where the text is cut."""
    whole = parse(text, *formats)
    assert parse(list(text), *formats) == whole
    for cut in range(1, len(text)):
        assert parse([text[:cut], text[cut:]], *formats) == whole
    return whole


def slips_in(text, calls, reasoning=None, allowed="any", ending=END):
    parser = new_parser(calls, reasoning, allowed)
    parser.feed(text)
    parser.finish(ending)
    return parser.memory.slips


def random_split(items, rng):
    cuts = sorted(rng.sample(range(len(items) + 1), min(len(items), rng.randint(1, 12))))
    return [items[start:end] for start, end in zip([0, *cuts], [*cuts, len(items)], strict=True)]


def marker_tokens(text):
    """The strings in `text` that real models have as special tokens."""
    return sorted(set(_TOKEN.findall(text)))


def write_model(folder, template=PLAIN_TEMPLATE, special=(), added=(), model_type="llama"):
    """A model with one token for each byte, whose ID is that byte."""
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in CHAR_OF_BYTE.items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|eos|>", "<|bos|>", *marker_tokens(template or ""), *special])
    tokenizer.add_tokens(list(added))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|eos|>", "bos_token": "<|bos|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


class Model:
    def __init__(self, folder, **options):
        self.renderer = Renderer.from_pretrained(folder, encoder="tokenizers", **options)
        self.format = ReplyFormat(self.renderer)

    def encode(self, text):
        return self.renderer.tokenizer.backend.encode(text, add_special_tokens=False).ids

    def prompt(self, text):
        return np.array(self.encode(text), dtype=np.uint32)

    def read(self, chunks, options, prompt=NO_PROMPT, resume=False):
        """Reads lists of IDs. With `resume`, a new reader takes over from saved state each time."""
        reader, events = self.format.reader(prompt, options), []
        for chunk in chunks:
            events += reader.feed(chunk)
            if resume:
                reader = self.format.reader(NO_PROMPT, options, reader.save())
        return collect(events + reader.finish(chosen=True))

    def read_text(self, text, options, prompt=NO_PROMPT):
        return self.read([[token] for token in self.encode(text)], options, prompt)
