"""Chat templates of our own invention, which no named family describes, and what each teaches."""

from typing import NamedTuple

from render_serve.reply.parsing.syntax import (
    JSON_TYPES,
    CallSyntax,
    Literals,
    ReasoningFormat,
    Tags,
)

_JSON = "{{ c.arguments | tojson }}"
_BARE = "{{ v if v is string else v | tojson }}"
_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'null' if v is none "
    "else 'number' if v is number else 'object' if v is mapping else 'array' }}"
)


class Invented(NamedTuple):
    template: str
    calls: CallSyntax
    reasoning: ReasoningFormat | None = None


def each(call, begin="", between="", end=""):
    """A turn's calls. In `call`, `c` is the function and `t` the whole call."""
    loop = "{% for t in m.tool_calls %}{% set c = t.function %}" + call
    body = begin + loop + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + end
    return "{% if m.tool_calls %}" + body + "{% endif %}"


def pairs(pair, between=""):
    separator = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for k, v in c.arguments.items() %}" + pair + separator + "{% endfor %}"


def chat(reply, prompt=""):
    """`reply` writes an assistant's message `m`, and `prompt` follows the generation header."""
    template = (
        "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|eos|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}"
        "<|eos|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + prompt + "{% endif %}"
    )
    return template.replace("\n", "{{ '\\n' }}")  # Jinja would trim those beside a block.


def thought(opener, closer):
    return "{% if m.reasoning %}" + opener + "{{ m.reasoning }}" + closer + "{% endif %}"


def _tags(key, value, end, between=""):
    return Tags(key, {kind: value.replace("TYPE", kind) for kind in JSON_TYPES}, end, between)


TEXT = "{{ m.content or '' }}"
INVENTED = {
    "json with other keys and an ID": Invented(
        chat(
            thought("<muse>\n", "\n</muse>\n")
            + TEXT
            + each(
                '{"ref": "{{ t.id }}", "do": "{{ c.name }}", "with": ' + _JSON + "}",
                "<|acts|>[",
                ", ",
                "]<|/acts|>",
            )
        ),
        CallSyntax(
            '{"ref": "$id", "do": "$name", "with": $arguments}',
            None,
            "<|acts|>[",
            ", ",
            "]<|/acts|>",
        ),
        ReasoningFormat("<muse>", "</muse>"),
    ),
    "a numbered header, and reasoning that the prompt opens": Invented(
        chat(
            "<|mull|>{{ m.reasoning or '' }}<|mulled|>"
            + TEXT
            + each("<|use|>{{ loop.index0 }} {{ c.name }}\n" + _JSON + "<|used|>", between="\n"),
            prompt="<|mull|>",
        ),
        CallSyntax("<|use|>$index $name\n$arguments<|used|>", between="\n"),
        ReasoningFormat("<|mull|>", "<|mulled|>"),
    ),
    "tags that name each value's type": Invented(
        chat(
            TEXT
            + each(
                '<run tool="{{ c.name }}">\n'
                + pairs('<arg key="{{ k }}" type="' + _TYPE + '">' + _BARE + "</arg>\n")
                + "</run>",
                "<runs>\n",
                "\n",
                "\n</runs>",
            )
        ),
        CallSyntax(
            '<run tool="$name">\n$arguments</run>\n',
            _tags('<arg key="', '" type="TYPE">', "</arg>\n"),
            "<runs>\n",
            end="</runs>",
        ),
    ),
    "tags with brackets around a string that has markup": Invented(
        chat(
            TEXT
            + each(
                "<run {{ c.name }}>"
                + pairs(
                    "<arg {{ k }}>{% if v is string and '<' in v %}<![RAW[{{ v }}]]>"
                    "{% else %}" + _BARE + "{% endif %}</arg>"
                )
                + "</run>"
            )
        ),
        CallSyntax(
            "<run $name>$arguments</run>",
            _tags("<arg ", ">", "</arg>")._replace(raw=("<![RAW[", "]]>")),
        ),
    ),
    "literals, and an answer with markers of its own": Invented(
        chat(
            thought("[PLAN]", "[/PLAN]")
            + "{% if m.content %}[SPEAK]{{ m.content }}[/SPEAK]{% endif %}"
            + each(
                "[EXEC]{{ c.name }}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")[/EXEC]",
            )
        ),
        CallSyntax("[EXEC]$name$arguments[/EXEC]", Literals("()", "=", ", ", '"')),
        ReasoningFormat("[PLAN]", "[/PLAN]", "[SPEAK]", "[/SPEAK]"),
    ),
    "a call that the prompt begins": Invented(
        chat(
            "{% if m.content %}@@user\n{{ m.content }}{% endif %}"
            + each("@@{{ c.name }}\n" + _JSON),
            prompt="@@",
        ),
        CallSyntax("@@$name\n$arguments", in_prompt=True, no_call="user\n"),
    ),
    "markers that are a label between two tokens": Invented(
        chat(
            "<|in|>plan<|go|>{{ m.reasoning or '' }}<|out|>plan<|go|>"
            "<|in|>say<|go|>"
            + TEXT
            + "<|out|>say<|go|>"
            + each(
                "<|in|>call {{ c.name }}<|go|>"
                + pairs("<|in|>arg {{ k }}<|go|>" + _BARE + "<|out|>arg<|go|>")
                + "<|out|>call<|go|>",
                "<|in|>calls<|go|>",
                end="<|out|>calls<|go|>",
            ),
            prompt="<|in|>plan<|go|>",
        ),
        CallSyntax(
            "<|in|>call $name<|go|>$arguments<|out|>call<|go|>",
            _tags("<|in|>arg ", "<|go|>", "<|out|>arg<|go|>"),
            "<|in|>calls<|go|>",
            end="<|out|>calls<|go|>",
        ),
        ReasoningFormat(
            "<|in|>plan<|go|>", "<|out|>plan<|go|>", "<|in|>say<|go|>", "<|out|>say<|go|>"
        ),
    ),
}
