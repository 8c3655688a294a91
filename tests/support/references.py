"""Checks of a renderer against transformers and against the promise that nothing is lost."""

import copy
import datetime
import json
import re
from unittest import mock

from transformers import PreTrainedTokenizerFast

from tests.support.chats import DATE, WORDS, answer, call, calling, codes, parts, say, tool

_PRINTED_PYTHON = re.compile(r"""\{['"]type['"]: ['"]text|\{'item'|\\"item\\"|\{\{"item""")


def reference_tokenizer(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


class _Clock(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.fromisoformat(DATE)


@mock.patch("transformers.utils.chat_template_utils.datetime", _Clock)
def transformers_text(tokenizer, template, request):
    """What transformers writes, or None if it fails, loses text or garbles it."""
    request = copy.deepcopy(request)
    try:
        text = tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools"),
            chat_template=template,
            add_generation_prompt=request.get("add_generation_prompt", True),
            continue_final_message=request.get("continue_final_message", False),
            tokenize=False,
        )
    except Exception:  # noqa: BLE001  Templates fail in every way.
        return None
    whole = set(WORDS.findall(json.dumps(request))) <= set(WORDS.findall(text))
    return text if whole and not _PRINTED_PYTHON.search(text) else None


def usual_requests():
    """Plain, multi-turn and tool conversations, by name."""
    ask, reply, again = say("user", "w1x é?"), say("assistant", "w2x."), say("user", " w3x\n")
    system = say("system", "w4x.")
    tools = [tool("stock", "w5x <5 kg & 倉庫", w6x={"type": "string", "description": "w7x"})]
    arguments = {"item": "w8x", "count": 2}
    first, second = "abcDEF123", "ghiJKL456"

    def loop(arguments, **more):
        return [ask, calling(call(arguments, first), **more), answer("w9x", first)]

    both = calling(call(arguments, first), call({"item": "w10x"}, second))
    chats = {
        "plain": [ask],
        "system": [system, ask],
        "turns": [system, ask, reply, again],
        "parts": [say("user", parts("w1x", "w2x"))],
        "one_part_each": [say(m["role"], parts(m["content"])) for m in (ask, reply, again)],
    }
    with_tools = {
        "tools": [ask],
        "tools_and_turns": [system, ask, reply, again],
        "object_arguments": loop(arguments),
        "text_arguments": loop(json.dumps(arguments)),
        "empty_content": loop(arguments, content=""),
        "text_and_call": loop(arguments, content="w11x"),
        "reasoning": loop(arguments, content="", reasoning_content="w12x"),
        "answered": [system, *loop(arguments), reply, again],
        "greeting": [reply, ask],
        "parallel": [ask, both, answer("w9x", first), answer("w13x", second)],
    }
    return {
        **{name: {"messages": messages} for name, messages in chats.items()},
        **{name: {"messages": chat, "tools": tools} for name, chat in with_tools.items()},
        "finished": {"messages": [ask, reply], "add_generation_prompt": False},
        "prefill": {
            "messages": [ask, say("assistant", "w2x is ")],
            "add_generation_prompt": False,
            "continue_final_message": True,
        },
    }


def unreported_losses(request, rendered):
    """The words that are missing from the prompt although no warning of their kind was given."""
    messages = request["messages"]
    sources = {
        "text_dropped": [m.get("content") for m in messages],
        "reasoning_dropped": [m.get("reasoning", m.get("reasoning_content")) for m in messages],
        "tool_call_dropped": [m.get("tool_calls") for m in messages],
        "tool_text_dropped": request.get("tools"),
    }
    shown = set(WORDS.findall(rendered.text))
    missing = {c: set(WORDS.findall(json.dumps(v))) - shown for c, v in sources.items()}
    unreported = {c: words for c, words in missing.items() if words and c not in codes(rendered)}
    false_alarms = {c: set() for c, words in missing.items() if not words and c in codes(rendered)}
    return unreported | false_alarms
