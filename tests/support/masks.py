"""Conversations to train on, and the plain reference for their masks."""

import functools
import itertools
import json
import random
import re
from unittest import mock

from render_serve.render.spans import mask
from render_serve.render.templates.template import ChatTemplate
from tests.support.chats import WORDS, answer, call, calling, load, say, tool
from tests.support.references import _Clock as Clock

MASKED = {"return_assistant_tokens_mask": True}
TOOLS = [tool("stock"), tool("price")]
_FILLERS = (" ", "\n", "\n\n3 ", ' "so" ', " é 倉庫 🧰 ", " a<b ", ". ")


@functools.lru_cache(maxsize=1)
def renderer_of(folder, template=None):
    return load(folder, template)


def trained(rendered, decode):
    """The text of each run of ones."""
    pairs = zip(rendered.token_ids, rendered.assistant_tokens_mask, strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    return [decode([token for token, _ in run]) for is_one, run in runs if is_one]


def training_chat(seed, header="", odd=True):
    """A body that ends with the assistant. `header` is text that a user may type.

    An `odd` one may have empty messages, an assistant who speaks first or twice, and spaces or
    tags at a text's edges.
    """
    rng, count = random.Random(seed), itertools.count(1)

    def text():
        words = [f"w{next(count)}x" for _ in range(rng.randint(1, 3))]
        edges = rng.choices(["", "", "", "", " ", "\n"] if odd else [""], k=2)
        return rng.choice(_FILLERS).join(words).join(edges)

    def content():
        forms = ["", '{{"said": "{}"}}', "<b>{}</b>", "{} /no_think", "<tool_response>{}"]
        return rng.choice(forms).format(text()) if odd and rng.random() < 0.25 else text()

    def reply():
        if odd and rng.random() < 0.15:
            return say("assistant", f"<think>\n{text()}\n</think>\n\n{text()}")
        return say("assistant", content(), **thought())

    def thought():
        return {"reasoning_content": text()} if thinks and rng.random() < 0.8 else {}

    def calls():
        names = rng.choices(["stock", "price"], k=rng.choice([1, 1, 2]))
        made = [call(json.dumps({"item": text()}), f"call{next(count):05}", n) for n in names]
        said = calling(*made, content=rng.choice(["", "", text()]), **thought())
        return [said, *(answer(content(), each["id"]) for each in made)]

    has_tools, thinks = rng.random() < 0.5, rng.random() < 0.4
    messages = [say("system", text())] if rng.random() < 0.4 else []
    if odd and rng.random() < 0.1:
        messages.append(say("assistant", text()))
    for _ in range(rng.randint(1, 3)):
        earlier = [m["content"] for m in messages if m["role"] == "assistant" and m["content"]]
        repeated = rng.choice(["", "", header]) + rng.choice(earlier or [text()])
        messages.append(say("user", repeated if rng.random() < 0.4 else content()))
        for _ in range(rng.choice([0, 1, 1, 2]) if has_tools else 0):
            messages += calls()
        for _ in range(2 if odd and rng.random() < 0.1 else 1):
            messages.append(reply())
    settings = rng.choice([{}, {}, {"enable_thinking": thinks}])
    return {"messages": messages, **({"tools": TOOLS} if has_tools else {}), **settings}


def header_of(renderer):
    """All that stands between a user's words and the reply."""
    return renderer.render({"messages": [say("user", "w0x")]}).text.rpartition("w0x")[2]


def sampled(renderer, body, at):
    """What the finished turn adds to its prompt, up to a stop token. None if that is unknown."""
    messages = body["messages"]
    if not any(message["role"] == "user" for message in messages[:at]):
        return None
    prompt = renderer.render(body | {"messages": messages[:at]}).text
    stops = [renderer.tokenizer.piece(token) for token in renderer.eos_token_ids]
    # Some end tokens belong to the next turn, and so are written only with it.
    for count in (at + 1, at + 2):
        turn = {"messages": messages[:count], "add_generation_prompt": False}
        if not (finished := renderer.render(body | turn).text).startswith(prompt):
            return None
        reply = finished[len(prompt) :]
        if ends := [reply.index(stop) + len(stop) for stop in stops if stop in reply]:
            return reply[: min(ends)]
    return None


def faults(renderer, body):
    """How the mask departs from the reference, which renders each turn by itself."""
    with mock.patch.object(mask, "_warn", wraps=mask._warn) as warn:
        out = renderer.render(body | MASKED)
    doubted = {at for at, _ in warn.call_args.args[0]}
    ones = [0] * len(out.ids)
    for at, message in enumerate(body["messages"]):
        spans = [span for span in out.message_spans if span.path == f"messages[{at}]"]
        texts = [renderer.tokenizer.decode(out.token_ids[s.start : s.end]) for s in spans]
        shown = set(WORDS.findall("".join(texts)))
        if not shown <= set(WORDS.findall(json.dumps(message))):
            yield at, "holds another message's words", texts
        if message["role"] != "assistant":
            if not shown >= set(WORDS.findall(message["content"])) & set(WORDS.findall(out.text)):
                yield at, "lacks its words", texts
            continue
        for span in spans:
            ones[span.start : span.end] = [1] * (span.end - span.start)
        if at in doubted:
            continue
        if not shown >= set(WORDS.findall(json.dumps(message))):
            yield at, "lacks its words, in silence", texts
        elif (expected := sampled(renderer, body, at)) is not None and texts != [expected]:
            yield at, "is not what was sampled, in silence", texts, expected
    if ones != out.assistant_tokens_mask:
        yield None, "the ones are not the assistant's spans"


def without_tags(template):
    """`with` is also a scope of its own, so the text stays the same."""
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)


def transformers_mask(tokenizer, renderer, body):
    """Its IDs and mask for the conversation as we adapted it. None if we also added to the text."""
    written, render = {}, ChatTemplate.render

    def spy(template, variables, date):
        text = render(template, variables, date)
        written[text] = {**variables, "chat_template": template.source}
        return text

    with mock.patch.object(ChatTemplate, "render", spy):
        given = written.get(renderer.render(body | {"add_generation_prompt": False}).text)
    if given is None:
        return None
    with mock.patch("transformers.utils.chat_template_utils.datetime", Clock):
        out = tokenizer.apply_chat_template(
            given.pop("messages"), return_assistant_tokens_mask=True, return_dict=True, **given
        )
    return out["input_ids"], out["assistant_masks"]


def differences(ids, ours, theirs, decode):
    """For each run of tokens on which two masks differ: who has the ones, and their text."""
    runs = itertools.groupby(zip(ids, ours, theirs, strict=True), lambda each: each[1] - each[2])
    return [
        ("ours" if side > 0 else "theirs", decode([token for token, *_ in run]))
        for side, run in runs
        if side
    ]
