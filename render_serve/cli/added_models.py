"""Reads `--add-model MODEL[,flag=value...]`, and works out each model's settings."""

import contextlib
import dataclasses
import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import click

from render_serve.cli.flags import PREFIX, flags, gather
from render_serve.protocol.errors import SetupError
from render_serve.render.options import RenderOptions

# These say how callers and engines are treated. The others describe one model's files.
INHERITED = (
    *("match", "tokenizer_loader", "date", "control_tokens", "truncation_side", "media"),
    *("trust_request_chat_template", "exclude_tools_when_tool_choice_none"),
    *("encoder", "cache", "cache_size", "template_timeout", "max_prompt_size"),
    *("limit_mm_per_prompt", "max_image_pixels"),
)
_NAMES = "served_model_name"
_SETTINGS = {
    str(flag.name): flag
    for flag in (
        *flags(RenderOptions)(click.Command("")).params,
        click.Option(["--served-model-name"]),
    )
}
_COMMA = re.compile(r"\s*,\s*")
_SETTING = re.compile(r"([^\s,=]*)(=?)")
_TO_COMMA, _TO_SPACE = re.compile(r"[^,]*"), re.compile(r"[^\s,]*")
_ENDS_VALUE = re.compile(r"[\s,]|\Z")


class AddedModel(NamedTuple):
    model: str
    settings: Mapping[str, Any]  # By field name, as the flags would give them.


class ModelSpec(NamedTuple):
    model: str
    names: tuple[str, ...]
    options: RenderOptions
    is_added: bool = False

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            if not self.is_added:
                raise
            alias = "" if self.names[0] == self.model else f" (served as {self.names[0]})"
            # The flag that a message suggests would go to the first model.
            hint = ". Its flags follow its name, as ,flag=value" if " --" in f" {error}" else ""
            raise SetupError(f"--add-model {self.model}{alias}: {error}{hint}") from error


def _read_value(text: str, at: int, plain: re.Pattern[str]) -> tuple[str, int]:
    """A JSON object as it stands, what a JSON string holds, or else plain text. And its end."""
    if text.startswith(('"', "{"), at):
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, at)
        except (ValueError, RecursionError):
            pass  # Jinja starts with a brace too.
        else:
            if _ENDS_VALUE.match(text, end):
                return value if isinstance(value, str) else text[at:end], end
    found = plain.match(text, at)
    assert found is not None
    return found[0].strip(), found.end()


def _read_model(text: str, plain: re.Pattern[str]) -> tuple[str, list[tuple[str, str | None]], int]:
    """The model that `text` starts with, its settings as typed, and where they end."""
    model, at = _read_value(text, 0, plain)
    settings: list[tuple[str, str | None]] = []
    while (comma := _COMMA.match(text, at)) and (found := _SETTING.match(text, comma.end())):
        value, at = _read_value(text, found.end(), plain) if found[2] else (None, found.end())
        settings.append((found[1], value))
    return model, settings, at


def _field(typed: str) -> str:
    return typed.removeprefix("--").replace("-", "_")


def _hint(name: str, has_value: bool, after: str | None) -> str:
    """For an unknown setting. `after` is the one before it."""
    if close := [_NAMES] if name == "name" else difflib.get_close_matches(name, _SETTINGS, 1):
        return f"try {close[0].replace('_', '-')}"
    if has_value or not name:
        return "see --help"
    if after is None:
        return "repeat --add-model for each model"
    if _field(after) == _NAMES:
        return "repeat served-model-name= for each name"
    return 'put a value with commas in "..."'


def _convert(typed: str, value: str | None, after: str | None) -> tuple[str, Any]:
    name = _field(typed)
    negated = name.startswith("no_") and value is None
    flag = _SETTINGS.get(name.removeprefix("no_") if negated else name)
    if flag is None or (negated and flag.type is not click.BOOL):
        hint = _hint(name, value is not None, after)
        raise ValueError(f"{typed!r} is not a render flag or served-model-name: {hint}")
    if value is None and flag.type is click.BOOL:
        return str(flag.name), not negated
    if not value:
        raise ValueError(f"{typed} needs a value, as in {typed}=VALUE")
    try:
        return name, flag.type.convert(value, None, None)
    except click.BadParameter as error:
        raise ValueError(f"{typed}: {error.message}") from None


def parse_added_model(text: str) -> AddedModel:
    """Raises `ValueError`."""
    text = text.strip()
    model, typed, end = _read_model(text, _TO_COMMA)
    if not model:
        raise ValueError(f"{text!r} does not start with a hub name or a folder")
    settings: dict[str, Any] = {}
    try:
        if end < len(text):
            raise ValueError(f"cannot read {text[end:].strip()!r}: write ,flag=value")
        for at, setting in enumerate(typed):
            name, value = _convert(*setting, typed[at - 1][0] if at else None)
            if name == _NAMES:
                settings[name] = (*settings.get(name, ()), value)
            elif settings.setdefault(name, value) != value:
                raise ValueError(f"{name.replace('_', '-')} is set twice")
    except ValueError as error:
        raise ValueError(f"{model}: {error}") from None
    return AddedModel(model, settings)


class _AddedModelType(click.ParamType):  # type: ignore[type-arg]
    name = "model"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return parse_added_model(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """At spaces, as for any flag that repeats, but not at those inside JSON."""
        models = []
        while rv := rv.lstrip():
            end = _read_model(rv, _TO_SPACE)[2]
            models.append(rv[:end])
            rv = rv[end:]
        return models


add_model_flag = click.option(
    "--add-model",
    type=_AddedModelType(),
    multiple=True,
    metavar="MODEL",
    envvar=f"{PREFIX}ADD_MODEL",
    help="Serve another model too; repeat it for more. After MODEL may come ,FLAG=VALUE for "
    "served-model-name and any render flag.",
)


def model_specs(model: str, values: Mapping[str, Any]) -> list[ModelSpec]:
    """The command's own model, then those that were added. `values` holds the parsed flags."""
    inherited = {name: values.get(name) for name in INHERITED}
    if values.get("max_model_len") == "none":  # That is no length: it leaves lengths to engines.
        inherited["max_model_len"] = "none"
    given = [(model, values, False)]
    for added, own in values.get("add_model", ()):
        given.append((added, inherited | own, "cache_size" in own))
    specs, sharing, owners = [], [], dict[str, str]()
    for at, (source, settings, has_own_cache) in enumerate(given):
        names = tuple(dict.fromkeys(settings.get(_NAMES) or (source,)))
        for name in names:
            if name in owners:
                raise SetupError(
                    f"{owners[name]} and --add-model {source} are both named {name!r}: "
                    "give one another name with served-model-name"
                )
            owners[name] = source
        specs.append(ModelSpec(source, names, gather(RenderOptions, settings), at > 0))
        if specs[-1].options.cache and not has_own_cache:
            sharing.append(at)
    for at in sharing:
        options = specs[at].options
        share = dataclasses.replace(options, cache_size=options.cache_size // len(sharing))
        specs[at] = specs[at]._replace(options=share)
    return specs
