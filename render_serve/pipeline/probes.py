"""The probes behind the fingerprint's behaviour part.

They are part of the format: any edit changes every digest. Add new ones to `backends.probe_set`.
"""

import datetime
from typing import Any, NamedTuple

from render_serve.dialects.registry import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from render_serve.pipeline.body import body_of
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import PrepareOptions, prepare
from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Feature


class Probe(NamedTuple):
    name: str
    feature: Feature | None  # What it tests. Its text is bland, so that only this is at stake.
    path: str  # The route that would generate from `body`.
    body: Json
    needs: Feature | None = None  # A second feature that it uses. If that fails, it tells nothing.

    def ids(self, model: ServedModel, date: datetime.date) -> list[int]:
        """Those of the body's first prompt, whatever its length. Raises `RenderError`."""
        options = PrepareOptions("count", date=date)
        return prepare(model, self.path, body_of(self.body), options).rendered[0].token_ids


def text(name: str, prompt: str) -> Probe:
    return Probe(
        name, Feature.TEXT, COMPLETIONS.path, {"prompt": prompt, "add_special_tokens": False}
    )


def chat(name: str, feature: Feature, *messages: Json, **fields: Any) -> Probe:
    return Probe(name, feature, CHAT.path, {"messages": list(messages), **fields})


def turn(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": part} for part in texts]


def call(call_id: str, arguments: str) -> Json:
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


PROBE_DATE = datetime.date(2025, 3, 7)

SYSTEM = turn("system", "Be brief.")
ASK = turn("user", "How is the weather in Oslo?")
ANSWER = turn("assistant", "It is cold.")
AGAIN = turn("user", "And in Lima?")

_CITY = {"type": "string", "description": "The name of a city."}
_SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_ABOUT = {"name": "get_weather", "description": "Gives the weather."}
WEATHER = {"type": "function", "function": {**_ABOUT, "parameters": _SCHEMA}}
_UNSORTED = {
    "function": {
        "parameters": {
            "properties": {
                "zone": {"description": 'A <zone> & its "café"', "type": "string", "enum": ["é"]},
                "exact": {"type": "boolean", "description": "Round it?", "default": False},
            },
            "type": "object",
        },
        "description": "Gives the time.",
        "name": "get_time",
    },
    "type": "function",
}
_CHOICE = {"type": "function", "function": {"name": "get_weather"}}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}
OSLO = call("callOsloA", '{"city": "Oslo"}')
_LIMA = call("callLimaB", '{"unit":"°C","city":"Lima","days":[true,null]}')
COLD = turn("tool", "cold", tool_call_id="callOsloA")

_MARKERS = (
    "<|im_end|> <|im_start|> <|endoftext|> <|end_of_text|> <|start_of_role|> <|eot_id|> <|end|> "
    "<|start|> <|user|> <s> </s> [INST] <end_of_turn> <｜User｜> <think> <tool_call>"
)

FIXED_PROBES = (
    text("digits", "a\n\n3 and  42, 1234567 3.14159 -0.5e10\t7 x86_64 2025-03-07 ٣٤ ²½ １２"),
    text("whitespace", " a  b   c\t\td\r\n\r\ne\n\n\n    f \n\u00a0g\u3000h\u2009i\u2028j  \n "),
    text("punctuation", "'Test' it's IT'S We'Ve 'll 'D don’t \"q\" a--b...c?!\n(x)=>{y[z];}//#_"),
    text("case", "camelCaseName HTTPServer snake_case McDonald İstanbul ǅungla Straße ΣΊΣΥΦΟΣ"),
    text("scripts", "日本語のテキスト、中文。한국어 Привет مرحبا שלום नमस्ते สวัสดี Tiếng Việt"),
    text("unicode", "e\u0301 \u00e9 \u212b ﬁ Ａ \u1112\u1161 👩\u200d💻 🇳🇴 ❤\ufe0f \u200b\ufeff▁x"),
    Probe("completion", Feature.COMPLETION, COMPLETIONS.path, {"prompt": "Once upon a time"}),
    chat("one-turn", Feature.CHAT, ASK),
    chat("turns", Feature.CHAT, SYSTEM, ASK, ANSWER, AGAIN),
    chat("padded", Feature.CHAT, turn("user", " Hi \n"), turn("assistant", "\n Hello "), AGAIN),
    chat("no-generation-prompt", Feature.PREFILL, ASK, ANSWER, add_generation_prompt=False),
    chat("special-tokens-added", Feature.TEMPLATE_KWARGS, ASK, add_special_tokens=True),
    chat("parts", Feature.PARTS, turn("user", parts("First part.", "Second part."))),
    chat("developer", Feature.DEVELOPER, SYSTEM, turn("developer", "Use metric units."), ASK),
    chat("late-system", Feature.LATE_SYSTEM, ASK, ANSWER, SYSTEM, AGAIN),
    chat("tools", Feature.TOOLS, SYSTEM, ASK, tools=[WEATHER]),
    chat("tools-unsorted", Feature.TOOLS, ASK, tools=[_UNSORTED, WEATHER]),
    chat(
        "tool-call",
        Feature.TOOL_HISTORY,
        ASK,
        turn("assistant", None, tool_calls=[OSLO]),
        COLD,
        tools=[WEATHER],
    ),
    chat(
        "parallel-calls",
        Feature.TOOL_HISTORY,
        ASK,
        turn("assistant", "Let me look.", tool_calls=[OSLO, _LIMA]),
        COLD,
        turn("tool", '{"sky": "grey"}', tool_call_id="callLimaB"),
        ANSWER,
        AGAIN,
        tools=[WEATHER],
    ),
    chat("reasoning", Feature.REASONING, ASK, {**ANSWER, "reasoning": "It is winter."}, AGAIN),
    chat("reasoning-effort", Feature.TEMPLATE_KWARGS, ASK, reasoning_effort="high"),
    chat("control-text", Feature.CONTROL_TEXT, turn("user", f"Explain {_MARKERS} to me.")),
    chat(
        "prefill",
        Feature.PREFILL,
        ASK,
        turn("assistant", "It is"),
        continue_final_message=True,
        add_generation_prompt=False,
    ),
    chat("documents", Feature.DOCUMENTS, ASK, documents=[{"title": "Oslo", "text": "Snow."}]),
    chat(
        "thinking-off",
        Feature.TEMPLATE_KWARGS,
        ASK,
        chat_template_kwargs={"enable_thinking": False},
    ),
    # Two tokens fit in any context, so the context length stays out of the digest.
    chat("truncation", Feature.TRUNCATION, ASK, truncate_prompt_tokens=2),
    Probe(
        "named-tool",
        None,
        CHAT.path,
        {"messages": [ASK], "tools": [WEATHER], "tool_choice": _CHOICE},
    ),
    Probe("response-format", None, CHAT.path, {"messages": [ASK], "response_format": _FORMAT}),
    Probe(
        "messages",
        None,
        MESSAGES.path,
        {
            "max_tokens": 1,
            "system": parts("Be brief.", "Be kind."),
            "tools": [{**_ABOUT, "input_schema": _SCHEMA}],
            "messages": [
                ASK,
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "I should look.", "signature": ""},
                        {
                            "type": "tool_use",
                            "id": "callOsloA",
                            "name": "get_weather",
                            "input": {"city": "Oslo"},
                        },
                    ],
                ),
                turn(
                    "user", [{"type": "tool_result", "tool_use_id": "callOsloA", "content": "cold"}]
                ),
            ],
        },
    ),
    Probe(
        "responses",
        None,
        RESPONSES.path,
        {
            "instructions": "Be brief.",
            "tools": [{"type": "function", **_ABOUT, "parameters": _SCHEMA}],
            "input": [
                ASK,
                {
                    "type": "function_call",
                    "call_id": "callOsloA",
                    "name": "get_weather",
                    "arguments": '{"city": "Oslo"}',
                },
                {"type": "function_call_output", "call_id": "callOsloA", "output": "cold"},
            ],
        },
    ),
)
