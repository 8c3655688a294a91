"""For each call format, a Jinja expression that writes one message's calls as its models do."""

_JSON = '{{ {"name": c.name, "KEY": c.arguments} | tojson }}'
_BARE = "{{ v if v is string else v | tojson }}"


def _each(call, before="", between="", after=""):
    loop = "{% for c in m.tool_calls | map(attribute='function') %}"
    return (
        before
        + loop
        + call
        + "{% if not loop.last %}"
        + between
        + "{% endif %}{% endfor %}"
        + after
    )


def _pairs(pair):
    return "{% for k, v in c.arguments.items() %}" + pair + "{% endfor %}"


def _dsml(section):
    parameter = (
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        f"{_BARE}</｜DSML｜parameter>\n"
    )
    call = '<｜DSML｜invoke name="{{ c.name }}">\n' + _pairs(parameter) + "</｜DSML｜invoke>\n"
    return _each(call, f"<｜DSML｜{section}>\n", "", f"</｜DSML｜{section}>")


def _deepseek(body):
    call = f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"
    return _each(call, "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>")


_OBJECT = _JSON.replace("KEY", "arguments")
_PYTHON_CALL = "{{ c.name }}(" + _pairs("{{ k }}={{ ([v] | string)[1:-1] }}, ") + ")"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

CALL_WRITERS = {
    "hermes": _each(f"<tool_call>\n{_OBJECT}\n</tool_call>", between=" "),
    "granite": _each(_OBJECT, "<|tool_call|>[", ", ", "]"),
    "phi4_mini_json": _each(_OBJECT, "functools[", ", ", "]"),
    "minimax": _each(_OBJECT + "\n", "<tool_calls>\n", "", "</tool_calls>"),
    "llama3_json": _each(_JSON.replace("KEY", "parameters"), between="; "),
    "mistral": _each("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
    "pythonic": _each(_PYTHON_CALL, "[", ", ", "]"),
    "lfm2": _each(_PYTHON_CALL, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "qwen3_coder": _each(
        "<tool_call>\n<function={{ c.name }}>\n"
        + _pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>"
    ),
    "glm45": _each(
        "<tool_call>{{ c.name }}\n"
        + _pairs("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>\n")
        + "</tool_call>"
    ),
    "minimax_m2": _each(
        '<invoke name="{{ c.name }}">\n'
        + _pairs('<parameter name="{{ k }}">' + _BARE + "</parameter>\n")
        + "</invoke>\n",
        "<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "deepseek_v3": _deepseek(
        "function<｜tool▁sep｜>{{ c.name }}\n```json\n{{ c.arguments | tojson }}\n```"
    ),
    "deepseek_v31": _deepseek("{{ c.name }}<｜tool▁sep｜>{{ c.arguments | tojson }}"),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": _each(
        "<|tool_call_begin|>functions.{{ c.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ c.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "gemma4": _GEMMA_VALUE
    + _each("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
}


def template_for(family):
    """A whole chat template, with `<think>` reasoning."""
    return (
        "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|eos|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.reasoning %}<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}"
        "{{ m.content or '' }}{% if m.tool_calls %}{{ '\\n' }}"
        + CALL_WRITERS[family]
        + "{% endif %}<|eos|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


_WORDS = [
    *("rivet", "00731", "true", "null", "a b", "倉庫", "🧰", "é", "<", "<b>", "x < y", "{", "}"),
    *("[1]", '"', "'", "\\", "\\n", "\n", "\t", ",", ":", "=", "(", ")", "%s", "\x07"),
]


def random_text(rng):
    return "".join(rng.choices(_WORDS, k=rng.randint(0, 5)))


def _random_value(rng, depth):
    makers = [
        lambda: random_text(rng),
        lambda: rng.randint(-5, 10**6),
        lambda: rng.choice([True, False, None, 2.5]),
        lambda: [_random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))],
        lambda: {
            key: _random_value(rng, depth + 1) for key in rng.sample("abc", rng.randint(0, 2))
        },
    ]
    return rng.choice(makers if depth < 3 else makers[:3])()


def random_arguments(rng):
    """Arguments that fit `replies.SCHEMA`."""
    values = {
        "text": random_text(rng),
        "count": rng.randint(-9, 999),
        "ratio": rng.choice([0.5, -1.25, 1e-07]),
        "flag": rng.random() < 0.5,
        "tags": [_random_value(rng, 1) for _ in range(rng.randint(0, 3))],
        "more": {"key": _random_value(rng, 1)},
    }
    return {key: values[key] for key in rng.sample(sorted(values), rng.randint(0, len(values)))}
