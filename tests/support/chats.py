"""Chat requests as agents send them, and a tiny model to render them with."""

import json
import random
import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from render_serve import Renderer

DATE = "2025-03-04"
SPECIAL = ("<s>", "</s>", "<|open|>", "<|close|>", "[TURN]")
ORDINARY = ("<think>", "</think>", "<|speaker|>")
WORDS = re.compile(r"w\d+x")  # Every text that `agent_request` writes holds some.


def write_model(folder, template=None, *, special=SPECIAL, config=None, **tokenizer_config):
    """A byte-level tokenizer with no merges, which adds BOS as Llama's does."""
    folder.mkdir(parents=True, exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ORDINARY])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | tokenizer_config))
    (folder / "config.json").write_text(json.dumps(config or {}))
    return folder


def load(folder, template=None, **options):
    options = {"date": DATE, "encoder": "tokenizers", **options}
    return Renderer.from_pretrained(folder, chat_template=template, **options)


def codes(rendered):
    return {notice.code for notice in rendered.warnings}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments, call_id="call_1", name="stock"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None, **more):
    return say("assistant", content, tool_calls=list(calls), **more)


def answer(content, call_id="call_1"):
    return say("tool", content, tool_call_id=call_id)


def tool(name="stock", description="Counts stock.", **properties):
    properties = properties or {"item": {"type": "string", "description": "What to count."}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def agent_request(seed, fillers=()):
    """A varied, valid chat body. `fillers` are mixed into the text of users and tools."""
    return _Agent(random.Random(seed), fillers).request()


class _Agent:
    _FILLERS = (
        " ",
        "\n",
        "\n\n3 ",
        ' "so" ',
        " it's 'Test' ",
        " é 倉庫 🧰 ",
        "\t",
        " a<b ",
        "\\n ",
    )

    def __init__(self, rng, fillers):
        self._rng, self._fillers, self._count = rng, tuple(fillers), 0

    def request(self):
        rng = self._rng
        messages = [
            say(role, self._content())
            for role in rng.choice(
                [
                    [],
                    [],
                    ["system"],
                    ["system"],
                    ["developer"],
                    ["system", "developer"],
                    ["system"] * 2,
                ]
            )
        ]
        tools = [self._tool(i) for i in range(rng.choice([0, 1, 3]))]
        if rng.random() < 0.1:
            messages.append(say("assistant", self._text()))
        elif tools and rng.random() < 0.1:
            messages += self._round(len(tools))
        for _ in range(rng.randint(1, 3)):
            messages += [say("user", self._content(True)) for _ in range(rng.choice([1, 1, 1, 2]))]
            for _ in range(rng.choice([0, 1, 2]) if tools else 0):
                messages += self._round(len(tools))
            if rng.random() < 0.15:
                messages.append(say(rng.choice(["system", "developer"]), self._content()))
            if rng.random() < 0.8:
                messages.append(say("assistant", self._content(), **self._reasoning()))
        while messages[-1]["role"] == "assistant":
            messages.pop()
        return {"messages": messages, **({"tools": tools} if tools else {})}

    def _word(self):
        self._count += 1
        return f"w{self._count}x"

    def _text(self, untrusted=False):
        fillers = self._FILLERS + (self._fillers if untrusted else ())
        pieces = [self._word() + self._rng.choice(fillers) for _ in range(self._rng.randint(1, 3))]
        return self._rng.choice(["", "", " "]) + "".join(pieces)

    def _content(self, untrusted=False):
        if self._rng.random() < 0.7:
            return self._text(untrusted)
        return parts(*(self._text(untrusted) for _ in range(self._rng.randint(1, 3))))

    def _reasoning(self):
        key = self._rng.choice([None, None, None, "reasoning", "reasoning_content"])
        return {key: self._text()} if key else {}

    def _tool(self, index):
        rng = self._rng
        item = {"type": "string", "description": self._text(True)}
        if rng.random() < 0.3:
            item["enum"] = [self._word(), self._word()]
        nested = {"type": "object", "description": "More.", "properties": {self._word(): item}}
        made = tool(f"tool_{index}", self._text(True), item=rng.choice([item, item, nested]))
        if rng.random() < 0.15:
            del made["function"][rng.choice(["description", "parameters"])]
        if rng.random() < 0.15:
            made["function"] = {"strict": True, **made["function"]}
        return made

    def _round(self, tool_count):
        rng = self._rng
        calls = [
            call(
                self._arguments(),
                f"call_{rng.getrandbits(64):x}",
                f"tool_{rng.randrange(tool_count)}",
            )
            for _ in range(rng.choice([1, 1, 2, 3]))
        ]
        content = rng.choice([None, None, "", self._text(), self._content()])
        results = [answer(self._content(True), made["id"]) for made in calls]
        rng.shuffle(results)
        return [calling(*calls, content=content, **self._reasoning()), *results]

    def _arguments(self):
        value = {"item": self._text(), "more": [1.5, None, {"deep": self._word()}]}
        usual = [json.dumps({"item": self._text()}), json.dumps(value, separators=(",", ":"))]
        odd = ["", "{}", f'{{"item": "{self._word()}', f'["{self._word()}", 7]']
        return self._rng.choice(usual * 3 + odd)
