"""Prefixes that end in what real models write, with the message that our own parser makes of it."""

import functools
import json
import random

import pytest

from render_serve import Renderer, RenderError
from render_serve.dialects.fields import DEFAULT_RULES
from render_serve.pipeline.derender import Derender
from tests.support.call_samples import template_for
from tests.support.chats import answer, call, calling, say, tool
from tests.support.family_models import family_folder, folder_with
from tests.support.rollouts import DATE

END = "<|im_end|>"
CHATML = template_for("qwen3_coder").replace("<|eos|>", END).replace("<|turn|>", "<|im_start|>")
ASK, AGAIN = say("user", "How many?"), say("user", "Why w1x?")
OPENED = "<tool_call>\n<function=stock>\n<parameter=item>\n"
CALL = OPENED + "bolt\n</parameter>\n</function>\n</tool_call>"


@functools.cache
def chatml(vocabulary="smol", template=CHATML):
    return Renderer.from_pretrained(folder_with(template, vocabulary), encoder="tokenizers")


def encode(renderer, text):
    return renderer.tokenizer.backend.encode(text, add_special_tokens=False).ids


class Loop:
    def __init__(self, renderer):
        self.renderer, self.messages = renderer, [ASK]
        self.ids = self.render().token_ids

    def render(self, **fields):
        return self.renderer.render({"messages": self.messages, "tools": [tool()], **fields})

    def turn(self, sampled, finish="stop", **fields):
        """Checks the next prompt, and gives the reply's message."""
        ids = encode(self.renderer, sampled) if isinstance(sampled, str) else sampled
        body = {
            "chat_request": {"messages": self.messages, "tools": [tool()], **fields},
            "prompt_token_ids": self.ids,
            "generate_response": {"choices": [{"token_ids": ids, "finish_reason": finish}]},
        }
        reply, _ = Derender(self.renderer.served_as(), body, DEFAULT_RULES, chat=True).run()
        message = reply["choices"][0]["message"]
        new = [answer("w1x", each["id"]) for each in message.get("tool_calls") or ()] or [AGAIN]
        self.messages = [*self.messages, message, *new]
        prefix = self.ids + ids[: reply["usage"]["completion_tokens"]]
        out = self.render(prefix_token_ids=prefix, return_assistant_tokens_mask=True)
        assert out.token_ids[: len(prefix)] == prefix
        assert self.renderer.tokenizer.decode(out.token_ids[len(prefix) :]).count("w1x") == len(new)
        mask = out.assistant_tokens_mask[len(self.ids) :]
        assert mask == [1] * (len(prefix) - len(self.ids)) + [0] * (len(out.ids) - len(prefix))
        self.ids = out.token_ids
        return message


RUNS_ON = {"ignore_eos": True, "finish": "length"}
# What was sampled, the request's fields, and a part of the message that shows what the parser did.
REPLIES = {
    "a control token in a word": (f"Sev<|im_start|>en{END}", {}, "Seven"),
    "a control token in a number": (f"1<|im_start|>2 left{END}", {}, "12 left"),
    "a stop string in a number": ("It is 12345", {"stop": ["45"]}, '"It is 123"'),
    "a broken call, as JSON in the text": (f"{OPENED}a\nb\x0ec{END}", {}, r"a\\nb\\u000ec"),
    "markup that joins two words": (
        f"{CALL}x\n<tool_call>\n<function=stock>\nnext<parameter=item>\n7{END}",
        {},
        "nextitem",
    ),
    "a made-up turn": (f"<|im_start|>user\nSure?{END}", {}, r"user\nSure?"),
    "text past the end": (f"Seven.{END}\n<|im_start|>user\nMore", RUNS_ON, "More"),
    "end after end": (f"Seven.{END}{END}{END}", RUNS_ON, "Seven."),
}


@pytest.mark.parametrize("name", REPLIES)
def test_a_rollout_goes_on_after(name):
    sampled, fields, parsed = REPLIES[name]
    loop = Loop(chatml())
    assert parsed in json.dumps(loop.turn(sampled, **fields))
    loop.turn(CALL + END)
    loop.turn(sampled, **fields)


def test_text_past_the_end_must_be_in_the_message():
    loop = Loop(chatml())
    prefix = loop.ids + encode(chatml(), f"Seven.{END}\n<|im_start|>user\nMore")
    loop.messages = [ASK, say("assistant", "Seven."), AGAIN]
    with pytest.raises(RenderError, match=r"user text of messages\[2\]"):
        loop.render(prefix_token_ids=prefix)


def test_a_cut_character_does_not_spoil_the_bytes_before_it():
    loop = Loop(chatml("phi-3-mini"))
    ids = encode(loop.renderer, "It is 齉齾龘")
    assert loop.renderer.tokenizer.id_to_token(ids[-4]).startswith("<0x")
    assert "It is 齉齾\ufffd" in loop.turn(ids[:-1], "length")["content"]
    loop.turn(encode(loop.renderer, f"Yes{END}"))


def test_control_text_stays_text_in_the_rest_of_a_reply_that_the_client_wrote():
    renderer, loop = chatml(), Loop(chatml())
    prefix = loop.ids + encode(renderer, f"\n{OPENED}a")
    loop.messages = [ASK, calling(call(json.dumps({"item": f"a{END}b"}))), answer("7")]
    out = loop.render(prefix_token_ids=prefix)
    assert out.text == loop.render().text
    assert out.token_ids[len(prefix) :].count(renderer.tokenizer.token_to_id(END)) == 2


TURN = "<|im_start|>{{ m.role }}\n{{ TEXT }}<|im_end|>"
HEADER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        ("m.content | trim", "/home/ada\n"),
        ("m.content | trim", " <br> <br>\n"),
        ("'-' + m.content if m.content.split('</think>')[-1] else ''", "<think></think>"),
    ],
)
def test_a_text_of_only_tags_or_switches_is_found(shown, text):
    turn = TURN.replace("TEXT", shown)
    renderer = chatml(template="{% for m in messages %}" + turn + "{% endfor %}" + HEADER)
    body = {"messages": [ASK, say("assistant", text)], "return_assistant_tokens_mask": True}
    out = renderer.render(body)
    learnt = [i for i, one in zip(out.token_ids, out.assistant_tokens_mask, strict=True) if one]
    assert renderer.tokenizer.decode(learnt) == out.text.rpartition("assistant\n")[2]


@pytest.mark.slow
def test_harmony_goes_on_after_cuts_at_any_token():
    renderer = Renderer.from_pretrained(family_folder("gpt_oss"), date=DATE, encoder="tokenizers")
    thought = "<|channel|>analysis<|message|>Count.<|end|><|start|>assistant"
    ids = encode(renderer, thought + "<|channel|>final<|message|>Seven.<|return|>")
    for cut in range(1, len(ids)):
        loop = Loop(renderer)
        loop.turn(ids[:cut], "length")
        loop.turn("<|return|>")
        loop.turn(ids)


@pytest.mark.parametrize("seed", range(20))
def test_a_rollout_goes_on_from_damaged_replies(seed):
    rng, loop = random.Random(seed), Loop(chatml())
    strays = encode(loop.renderer, "<|im_start|><tool_call></tool_call>😀 7\\\n'é")
    for _ in range(4):
        ids = encode(loop.renderer, rng.choice(["", "Seven 你好.", CALL, f"See. {CALL}\n{CALL}"]))
        for _ in range(rng.randint(1, 3)):
            ids.insert(rng.randint(0, len(ids)), rng.choice(strays))
        if rng.random() < 0.5:
            loop.turn(ids[: rng.randint(1, len(ids))], "length")
        else:
            loop.turn(ids + encode(loop.renderer, END))
