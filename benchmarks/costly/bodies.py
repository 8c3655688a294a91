"""Request bodies that can be grown along one field, or along two at once."""

import random
import string
from collections.abc import Callable
from typing import NamedTuple

MILLION = 1_000_000
VOCABULARY = 49_152
# Tokens of SmolLM2: an ordinary one, and its longest, of 81 characters.
WORD, LONG_TOKEN = 1000, 46_778

_LETTERS = "".join(random.Random(0).choices(string.ascii_lowercase, k=100_003))
_PROSE = " ".join(_LETTERS[at : at + 1 + at % 7] for at in range(0, 30_000, 3))


class Field(NamedTuple):
    grow: Callable[[int], dict]  # From a size to a part of a body.
    most: int  # A size that is past a limit, or that about fills the largest body.


def fill(unit, chars):
    return (unit * (chars // len(unit) + 1))[:chars]


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def called(calls, **more):
    return {
        "messages": [{"role": "assistant", "tool_calls": calls, **more}, *user("a")["messages"]]
    }


def call(arguments="{}"):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def names(count):
    return map(str, range(count))


def properties(count):
    return {"type": "object", "properties": {name: {"type": "null"} for name in names(count)}}


def chain(count, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{count}": {"type": "null"}}}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def nested(value, depth, wrap):
    for _ in range(depth):
        value = wrap(value)
    return value


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def shaped(**constraint):
    return {"structured_outputs": constraint}


def long_paths(count):
    return nested(properties(count), 40, lambda inner: {"properties": {"k" * count: inner}})


def rules(count):
    return (
        "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}?\n' for i in range(count)) + f'r{count}: "a"'
    )


def scored(count):
    entry = {"token_id": LONG_TOKEN, "logprob": -1.0, "rank": 1}
    return {"content": [{**entry, "top_logprobs": [entry] * 20}] * count}


def choices(*items):
    return {"generate_response": {"choices": list(items)}}


def document(content):
    return [{"type": "document", "source": {"type": "content", "content": content}}]


def turn(content):
    return {"role": "assistant", "content": content}


TEXTS = {
    "prose": _PROSE,
    "emoji": _PROSE + "😀",
    "digits": "1234567 ",
    "one word": _LETTERS,
    "one character": "=",
    "spaces": " ",
    "angle brackets": "<",
    "control tokens": "<|im_end|>",
}
ONE_WORD = ("one word", "one character", "spaces", "angle brackets", "word prompt")
UNKNOWN = {
    "unknown arrays": Field(lambda k: {"x": [[]] * k}, 10 * MILLION),
    "unknown keys": Field(lambda k: {"y": dict.fromkeys(names(k), 0)}, 2 * MILLION),
    "long numbers": Field(lambda k: {"w": [10**4200] * k}, 7000),
    "unknown text": Field(lambda k: {"z": "😀" + "\n" * k}, 15 * MILLION),
}
SAMPLING = {
    "n": Field(lambda k: {"n": k}, 128),
    "max_tokens": Field(lambda k: {"max_tokens": k, "min_tokens": k}, 4000),
    "stop": Field(lambda k: {"stop": [fill(f"{i}e", k) for i in range(64)]}, 1024),
    "stop_token_ids": Field(lambda k: {"stop_token_ids": [WORD] * k}, 5 * MILLION),
    "logit_bias": Field(lambda k: {"logit_bias": dict.fromkeys(names(k), 1)}, VOCABULARY),
    "prompt_logprobs": Field(lambda k: {"prompt_logprobs": k}, 20),
    "penalties": Field(lambda _: {"repetition_penalty": 1.1, "top_p": 0.9, "seed": 1}, 1),
    "stream": Field(lambda _: {"stream": True}, 1),
}
CONSTRAINTS = {
    "ambiguous grammar": Field(lambda _: shaped(grammar="start: a\na: a a | a a a | /./"), 1),
    "chained rules": Field(lambda k: shaped(grammar=rules(k)), 20_000),
    "regex": Field(lambda k: shaped(regex="(a|b)?" * k), MILLION),
    "choice": Field(lambda k: shaped(choice=[*names(k)]), 2 * MILLION),
    "schema as text": Field(lambda k: shaped(json='{"x":[' + "[]," * k + "0]}"), 10 * MILLION),
}
SCHEMAS = {
    "chained objects": Field(lambda k: formatted(chain(k, holding)), 1000),
    "chained references": Field(lambda k: formatted(chain(k, dict)), 10_000),
    "doubling references": Field(lambda k: formatted(chain(k, lambda r: {"allOf": [r, r]})), 100),
    "properties": Field(lambda k: formatted(properties(k)), MILLION),
    "long paths": Field(lambda k: formatted(long_paths(k)), 300_000),
}
CONVERSATION = {
    **{name: Field(lambda k, u=u: user(fill(u, k)), 30 * MILLION) for name, u in TEXTS.items()},
    "special tokens": Field(lambda k: {"messages": [turn("<|im_end|>" * k)]}, 3 * MILLION),
    "messages": Field(lambda k: {"messages": user("a")["messages"] * k}, 20_000),
    "parts": Field(lambda k: user([{"type": "text", "text": "a"}] * k), MILLION),
    "bare parts": Field(lambda k: user(["a"] * k), 7 * MILLION),
    "reasoning": Field(lambda k: called([], content="a", reasoning="a\n" * k), 10 * MILLION),
    "calls": Field(lambda k: called([call()] * k), 400_000),
    "arguments": Field(lambda k: called([call('{"a":[' + "[]," * k + "0]}")]), 10 * MILLION),
    "message keys": Field(lambda k: called([call()], **dict.fromkeys(names(k), "a")), 2 * MILLION),
    "tools": Field(lambda k: {"tools": [tool(n, properties(9)) for n in names(k)]}, 2048),
    "tool schema": Field(lambda k: {"tools": [tool("f", properties(k))]}, MILLION),
    "documents": Field(lambda k: {"documents": [{"text": "a"}] * k}, 2 * MILLION),
    "kwargs": Field(lambda k: {"chat_template_kwargs": dict.fromkeys(names(k), 0)}, 2 * MILLION),
}
PROMPTS = {
    "prompts": Field(lambda k: {"prompt": ["a"] * k}, 20_000),
    "text prompt": Field(lambda k: {"prompt": [fill(_PROSE, k)]}, 30 * MILLION),
    "word prompt": Field(lambda k: {"prompt": [fill(_LETTERS, k)]}, 10 * MILLION),
    "ID prompt": Field(lambda k: {"prompt": [[LONG_TOKEN] * k]}, 5 * MILLION),
    "echo": Field(lambda k: {"echo": True, "logprobs": k, "return_token_ids": True}, 20),
}
RESPONSES = {
    "items": Field(lambda k: {"input": [turn("a")] * k}, 20_000),
    "items after a call": Field(
        lambda k: {
            "input": [{"type": "function_call", "call_id": "1", "name": "f"}]
            + [turn(["a"] * 100)] * k
        },
        19_000,
    ),
    "trimmed history": Field(
        lambda k: {"input": user(_PROSE[:1000])["messages"] * k, "truncation": "auto"}, 19_000
    ),
    "metadata": Field(lambda k: {"metadata": {"a": "a" * k}, "stream": True}, 30 * MILLION),
    "echoed numbers": Field(lambda k: {"metadata": {"b": [10**4200] * k}, "stream": True}, 7000),
    "namespace": Field(
        lambda k: {
            "tools": [
                {
                    "type": "namespace",
                    "name": "n",
                    "description": fill(_PROSE, k),
                    "tools": [{"name": name} for name in names(min(k, 2000))],
                }
            ]
        },
        MILLION,
    ),
}
BLOCKS = {
    "blocks": CONVERSATION["parts"],
    "nested blocks": Field(lambda k: user(nested([{"type": "image"}] * k, 40, document)), MILLION),
    "tools": Field(lambda k: {"tools": [{"name": "f", "input_schema": properties(k)}]}, MILLION),
    "text": CONVERSATION["prose"],
}
DERENDER = {
    "IDs": Field(lambda k: choices({"token_ids": [WORD] * k}), 5 * MILLION),
    "long tokens": Field(lambda k: choices({"token_ids": [LONG_TOKEN] * k}), 5 * MILLION),
    "logprobs": Field(lambda k: choices({"token_ids": [WORD] * k, "logprobs": scored(k)}), 30_000),
    "choices": Field(lambda k: choices(*[{"token_ids": [WORD]}] * k), 126),
    "prompt IDs": Field(
        lambda k: {"prompt_token_ids": [WORD] * k, "chat_request": {"return_token_ids": True}},
        5 * MILLION,
    ),
    "stop": Field(lambda k: {"chat_request": SAMPLING["stop"].grow(k)}, 1024),
}
CHUNKS = {
    "choices": Field(
        lambda k: {"generate_chunk": {"choices": [{"index": i + 1} for i in range(k)]}}, 127
    ),
    "prompt IDs": Field(lambda k: {"prompt_token_ids": [WORD] * k}, 5 * MILLION),
}
FROM_IDS = {
    "IDs": Field(lambda k: {"token_ids": [WORD] * k}, 5 * MILLION),
    **{
        name: Field(lambda k, field=field: {"sampling_params": field.grow(k)}, field.most)
        for name, field in (SAMPLING | CONSTRAINTS).items()
        if name in ("n", "logit_bias", "prompt_logprobs", "chained rules")
    },
}
CHAT_ONLY = {
    "logprobs": Field(lambda k: {"logprobs": True, "top_logprobs": k}, 20),
    "forced tool": Field(lambda _: {"tools": [tool("g", {})], "tool_choice": "required"}, 1),
}
DETOKENIZE = {
    "IDs": Field(lambda k: {"tokens": [30] * k}, 10 * MILLION),
    "long tokens": Field(lambda k: {"tokens": [LONG_TOKEN] * k}, 5 * MILLION),
}
TOKEN_STRS = {"token_strs": Field(lambda _: {"return_token_strs": True}, 1)}

# Other ways to fill a field that is paired already.
UNPAIRED = {
    *ONE_WORD,
    *("prose", "digits", "special tokens", "bare parts", "reasoning", "tool schema"),
    *("chained rules", "regex", "schema as text", "chained references", "doubling references"),
    *("chained objects", "long paths", "unknown keys", "unknown text", "long numbers"),
}

_CHAT = user("Hi") | {"max_tokens": 2}
_COMPLETION = {"prompt": ["Hi"], "max_tokens": 2}
_CHUNK = {
    "stream": True,
    "completion_request": {"prompt": "a", "return_token_ids": True},
    "generate_chunk": {"choices": [{"token_ids": [WORD]}]},
}
_GENERATE = {"token_ids": [WORD], "sampling_params": {"max_tokens": 2}}

# Each route's smallest body, and the fields along which it grows.
ROUTES = {
    "/v1/chat/completions": (
        _CHAT,
        CONVERSATION | SAMPLING | CHAT_ONLY | CONSTRAINTS | SCHEMAS | UNKNOWN,
    ),
    "/v1/completions": (_COMPLETION, PROMPTS | SAMPLING),
    "/v1/completions/render": (_COMPLETION, PROMPTS | SAMPLING | CONSTRAINTS | SCHEMAS | UNKNOWN),
    "/v1/responses": ({"input": _CHAT["messages"], "max_output_tokens": 2}, RESPONSES),
    "/v1/messages/count_tokens": (_CHAT, BLOCKS),
    "/inference/v1/generate": (_GENERATE, FROM_IDS),
    "/tokenize": (_CHAT, CONVERSATION | TOKEN_STRS | UNKNOWN),
    "/detokenize": ({"tokens": [WORD]}, DETOKENIZE),
    "/inspect/v1/chat/completions": (_CHAT, {"prose": CONVERSATION["prose"]}),
    "/v1/completions/derender": (_CHUNK, CHUNKS),
    "/v1/chat/completions/derender": (
        choices({"token_ids": []}) | {"chat_request": _CHAT},
        DERENDER,
    ),
}


def merged(body, part):
    """Arrays are joined and objects merged. Of two other values, the later one stays."""
    if isinstance(body, list) and isinstance(part, list):
        return body + part
    if not (isinstance(body, dict) and isinstance(part, dict)):
        return part
    return {**body, **part, **{key: merged(body[key], part[key]) for key in body.keys() & part}}


def build(route, sizes):
    body, fields = ROUTES[route]
    for name, size in sizes.items():
        body = merged(body, fields[name].grow(size))
    return body
