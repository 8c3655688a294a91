"""Stand-in models for the formats defined in code, and seeded requests that vLLM accepts too."""

import functools
import json
import tempfile
from pathlib import Path

from tests.support.replies import Model, write_model

DATE = "2026-01-15"
MODEL_TYPES = {"harmony": "gpt_oss", "deepseek_v32": "deepseek_v32", "deepseek_v4": "deepseek_v4"}
DEEPSEEK_SPECIAL = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
DEEPSEEK_ADDED = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
INKLING_SPECIAL = [
    *(f"<|message_{role}|>" for role in ("user", "model", "system", "tool")),
    *(f"<|content_{kind}|>" for kind in ("text", "thinking", "invoke_tool_json", "xml", "image")),
    *(f"<|content_{kind}|>" for kind in ("invoke_tool_text", "tool_error", "model_end_sampling")),
    "<|end_message|>",
]
INKLING_TYPES = {"inkling": "inkling_mm_model", "inkling2": "inkling2"}
STOCK = {
    "name": "stock",
    "description": "Counts stock.\nBe brief.",
    "parameters": {
        "type": "object",
        "properties": {
            "item": {"type": "string", "description": "Its name, such as écrou."},
            "aisles": {"type": "array", "items": {"type": "integer"}},
            "unit": {"type": "string", "enum": ["box", "kg"], "default": "box"},
        },
        "required": ["item"],
    },
}
CLOCK = {"name": "clock", "description": "", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (STOCK, CLOCK)]
_TEXTS = ["How many?", " It's 12345 倉庫 🧰\n\n", "DON'T", "a\r\n\t/b  ", "plural", "s follow"]


@functools.cache
def stand_in(name, **options):
    """Harmony's folder holds nothing but config.json. The others have one token for each byte."""
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        if name == "harmony":
            (folder / "config.json").write_text('{"model_type": "gpt_oss"}')
        elif name in INKLING_TYPES:
            write_model(folder, None, INKLING_SPECIAL, (), INKLING_TYPES[name])
        else:
            write_model(folder, None, DEEPSEEK_SPECIAL, DEEPSEEK_ADDED, MODEL_TYPES[name])
        return Model(folder, date=DATE, **options)


def random_request(rng, name):
    def text():
        if rng.random() < 0.25:
            return [{"type": "text", "text": part} for part in rng.sample(_TEXTS, 2)]
        return rng.choice(_TEXTS)

    def assistant(**fields):
        return {"role": "assistant", "reasoning": rng.choice(_TEXTS), **fields}

    has_tools, messages = rng.random() < 0.6, []
    if rng.random() < 0.6:
        messages.append({"role": rng.choice(["system", "system", "developer"]), "content": text()})
    for turn in range(last := rng.randint(1, 3)):
        if turn and rng.random() < 0.3:
            messages.append(
                {"role": rng.choice(["system", "developer", "user"]), "content": text()}
            )
        messages.append({"role": "user", "content": text()})
        for step in range(rng.randint(0, 2) if has_tools else 0):
            calls = [
                {"id": f"call_{turn}{step}{n}", "type": "function", "function": function}
                for n, function in enumerate(rng.choices(_CALLS, k=rng.randint(1, 2)))
            ]
            messages.append(assistant(content=rng.choice([None, text()]), tool_calls=calls))
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "content": text()}
                for call in rng.sample(calls, len(calls))
            ]
        if turn < last - 1:
            messages.append(assistant(content=text()))
    settings = [{}, *({"reasoning_effort": effort} for effort in ("low", "medium", "high"))]
    if name != "harmony":
        settings += [{"reasoning_effort": effort} for effort in ("none", "max", "xhigh")]
        settings += [{"chat_template_kwargs": {"thinking": on}} for on in (True, False)]
    if name == "deepseek_v4":
        settings.append({"chat_template_kwargs": {"drop_thinking": False}})
    return {"messages": messages, **({"tools": TOOLS} if has_tools else {}), **rng.choice(settings)}


_CALLS = [
    {"name": "stock", "arguments": json.dumps({"item": 'é"\n', "aisles": [1, 2]})},
    {"name": "clock", "arguments": "{}"},
]
