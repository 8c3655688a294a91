"""The renderer's settings. They are flags, and keywords of `Renderer.from_pretrained`."""

import dataclasses
import datetime
import difflib
import json
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from render_serve.protocol.errors import SetupError
from render_serve.protocol.flags import Implied, byte_size, option

# The defaults without `--match vllm`, and with it.
_IMPLIED = {"tokenizer_loader": ("file", "transformers"), "control_tokens": ("escape", "parse")}
_IMAGES = 999  # In one prompt. This and the limit on pixels are vLLM's.
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # As vLLM reads them.


def _default(name: str, match: str = "none") -> Any:
    return Implied(_IMPLIED[name][match == "vllm"])


def _context_length(text: str) -> int | str:
    if text.lower() in ("auto", "none"):
        return text.lower()
    digits = text[:-1] if text[-1:] in _MULTIPLES else text
    count = int(digits) * _MULTIPLES.get(text[-1], 1) if digits.isdecimal() else 0
    if count < 2:
        raise ValueError(f"{text!r} is not a token count such as 8192 or 32K, 'auto' or 'none'")
    return count


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a date in the form YYYY-MM-DD") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"""{text!r} is not a JSON object such as {{"enable_thinking": false}}""")
    return value


def _image_count(text: str) -> int:
    """vLLM takes `{"image": 4}` and `{"image": {"count": 4}}`, beside other kinds of media."""
    count = int(text) if text.isdecimal() else _json_object(text).get("image", _IMAGES)
    count = count.get("count", _IMAGES) if isinstance(count, dict) else count
    if type(count) is not int or count < 0:
        raise ValueError(f"""{text!r} is not a count such as 8 or {{"image": 8}}""")
    return count


@dataclass(frozen=True, kw_only=True)
class RenderOptions:
    revision: str | None = option(
        None, "The hub branch, tag or commit to load.", shapes_prompt=False
    )
    tokenizer_loader: Literal["file", "transformers"] = option(
        _default("tokenizer_loader"),
        "'file' follows tokenizer.json. 'transformers' follows AutoTokenizer, which can differ.",
        shapes_prompt=True,
    )
    trust_remote_code: bool = option(
        False, "Let transformers run the tokenizer code that a model ships.", shapes_prompt=False
    )
    prompt_format: str = option(
        "auto",
        "A format defined in code: its name, 'auto' to go by the model, or 'none'.",
        metavar="NAME",
        shapes_prompt=True,
    )
    chat_template: str | None = option(
        None, "A chat template, as a file or as text, in place of the model's.", shapes_prompt=True
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        None,
        "Template variables for every request. A request's own take precedence.",
        parse=_json_object,
        metavar="JSON",
        shapes_prompt=True,
    )
    trust_request_chat_template: bool = option(
        False, "Let a request bring its own chat template.", shapes_prompt=True
    )
    exclude_tools_when_tool_choice_none: bool = option(
        False, "Leave the tools out of the prompt when tool_choice is 'none'.", shapes_prompt=True
    )
    match: Literal["none", "vllm"] = option(
        "none",
        "'vllm' gives the IDs of vLLM's Python server, and so changes the defaults to "
        "--tokenizer-loader transformers and --control-tokens parse.",
        shapes_prompt=True,
    )
    date: datetime.date | None = option(
        None,
        "Pin the date that templates see. By default it is today in UTC.",
        parse=_date,
        metavar="YYYY-MM-DD",
        shapes_prompt=True,
    )
    control_tokens: Literal["escape", "parse", "reject"] = option(
        _default("control_tokens"),
        "What to do with control-token text from users and tools.",
        shapes_prompt=True,
    )
    truncation_side: Literal["left", "right"] = option(
        "left", "The side that is cut when a request truncates and names none.", shapes_prompt=True
    )
    # The fingerprint has a part for images if they are rendered, which is all that this changes.
    media: Literal["auto", "placeholder", "reject", "omit"] = option(
        "auto",
        "What becomes of images, audio, video and files: 'auto' renders a vision model's images "
        "and gives a text-only model placeholders, and 'omit' returns no fingerprint.",
        shapes_prompt=False,
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None,
        "Settings of the image processor in place of the model's, as in vLLM.",
        parse=_json_object,
        metavar="JSON",
        shapes_prompt=True,
    )
    limit_mm_per_prompt: int = option(
        _IMAGES,
        "Images in one prompt: a number, or vLLM's JSON.",
        parse=_image_count,
        metavar="N",
        shapes_prompt=False,
    )
    max_image_pixels: int = option(178_956_970, "Pixels in one image.", shapes_prompt=False)
    max_model_len: int | Literal["auto", "none"] = option(
        "auto",
        "The context length in tokens: 'auto' reads the model's, 'none' turns the check off.",
        parse=_context_length,
        metavar="N",
        shapes_prompt=False,
    )
    encoder: Literal["auto", "tokenizers"] = option(
        "auto", "'auto' uses fastokens where it is known to be exact.", shapes_prompt=False
    )
    cache: bool = option(True, "Reuse the work of earlier turns and prompts.", shapes_prompt=False)
    cache_size: int = option(
        256 << 20, "Memory for that cache.", parse=byte_size, shapes_prompt=False
    )
    template_timeout: float = option(
        10.0, "Seconds that a template may run for one request.", shapes_prompt=False
    )
    max_prompt_size: int = option(
        64 << 20,
        "Characters that a template may write for one request.",
        parse=byte_size,
        shapes_prompt=False,
    )
    tool_call_parser: str = option(
        "auto", "How to read tool calls: a parser's name, 'auto' or 'none'.", shapes_prompt=False
    )
    reasoning_parser: str = option(
        "auto", "How to read reasoning: a parser's name, 'auto' or 'none'.", shapes_prompt=False
    )

    def __post_init__(self) -> None:
        for name in _IMPLIED:
            if isinstance(getattr(self, name), Implied):
                object.__setattr__(self, name, _default(name, self.match))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Takes values as Python objects or as a flag's text. None stands for the default."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        hints = typing.get_type_hints(cls)
        values = {}
        for name, value in keywords.items():
            if name not in fields:
                close = "".join(f"; try {n!r}" for n in difflib.get_close_matches(name, fields, 1))
                raise TypeError(f"unknown renderer option {name!r}{close}")
            if value is not None:
                try:
                    values[name] = _convert(value, hints[name], fields[name].metadata["parse"])
                except (TypeError, ValueError) as error:
                    raise SetupError(f"{name}: {error}") from error
        return cls(**values)


def _convert(value: Any, hint: Any, parse: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, datetime.datetime):
        value = value.date()
    if parse is not None:
        return parse(json.dumps(dict(value)) if isinstance(value, Mapping) else str(value))
    if typing.get_origin(hint) is Literal:
        if value not in typing.get_args(hint):
            raise ValueError(f"{value!r} is not one of {', '.join(typing.get_args(hint))}")
    elif not isinstance(value, int | float if hint is float else hint):
        raise ValueError(f"{value!r} is not of type {getattr(hint, '__name__', hint)}")
    return value
