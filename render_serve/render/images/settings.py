"""An image processor's settings, from the model's files and the operator's overrides."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from render_serve.protocol.errors import SetupError
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor

FLAG = "--mm-processor-kwargs"
_MOST_TOKENS = 1 << 20  # For one image. The largest default is 16,384.
_LONGEST = 1 << 16


def bounded(tokens: int) -> int:
    if tokens > _MOST_TOKENS:
        raise ValueError(f"would take {tokens} tokens, and one image may take {_MOST_TOKENS}")
    return tokens


@dataclass(kw_only=True)
class Settings:
    """A bad override raises `SetupError`. A bad value in a file raises `UnknownProcessor`,
    since the model can still serve text."""

    name: str  # The processor's class.
    tokenizer: Mapping[str, Any]
    processor: Mapping[str, Any]  # The processor's own arguments.
    image: Mapping[str, Any]  # Its image processor's.
    overrides: Mapping[str, Any]
    read: set[str] = field(default_factory=set)  # The keys that an override may have.

    def sources(self) -> tuple[Mapping[str, Any], ...]:
        """The strongest first. A keyword given to `AutoProcessor` is saved with the tokenizer,
        and transformers passes it from there to every call of the image processor."""
        return self.overrides, self.tokenizer, self.image

    def value(self, key: str, default: Any) -> Any:
        self.read.add(key)
        return next((s[key] for s in self.sources() if s.get(key) is not None), default)

    def number(self, key: str, default: int | None, most: int = _LONGEST) -> int:
        return self.checked(key, self.value(key, default), most)

    def fixed(self, key: str, default: int | None, saved: Mapping[str, Any], least: int = 1) -> int:
        """A number that the weights depend on, so that an override may only repeat it."""
        found = default if saved.get(key) is None else saved[key]
        number = replace(self, overrides={}).checked(key, found, _LONGEST, least)
        self.read.add(key)
        if self.overrides.get(key, number) != number:
            self.refuse(key, f"the model's own {number}", self.overrides[key])
        return number

    def checked(self, key: str, value: Any, most: int, least: int = 1) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            self.refuse(key, f"a whole number from {least} to {most}", value)
        return int(value)

    def fraction(self, key: str, value: Any, least: float, most: float) -> float:
        if type(value) not in (int, float) or not least <= value <= most:
            self.refuse(key, f"a number from {least} to {most}", value)
        return float(value)

    def choice(self, key: str, default: Any, among: Collection[Any] = (True, False)) -> Any:
        value = self.value(key, default)
        if not any(type(value) is type(one) and value == one for one in among):
            self.refuse(key, " or ".join(map(json.dumps, among)), value)
        return value

    def require(self, key: str, value: bool | None) -> None:
        """A setting whose other values we do not count."""
        self.choice(key, value, [value])

    def sides(self, key: str, default: Mapping[str, int], most: int = _LONGEST) -> list[int]:
        """The values of an object such as `size`, which must have the keys of `default`."""
        value = self.value(key, default)
        if isinstance(value, int) and "height" in default:
            value = dict.fromkeys(default, value)
        elif isinstance(value, Mapping) and key in self.overrides:  # vLLM takes a part of one.
            saved = replace(self, overrides={}).sides(key, default, most)
            value = dict(zip(default, saved, strict=True)) | dict(value)
        if not isinstance(value, Mapping) or {k for k in value if value[k]} != set(default):
            self.refuse(key, f"an object such as {json.dumps(default)}", value)
        return [self.checked(key, value[side], most) for side in default]

    def token(self, name: str, default: str) -> str:
        """A token that the tokenizer names, such as `image_token`."""
        groups = ("extra_special_tokens", "model_specific_special_tokens")
        for group in (*map(self.tokenizer.get, groups), self.tokenizer):
            token = group.get(name) if isinstance(group, dict) else None
            token = token.get("content") if isinstance(token, dict) else token
            if token and isinstance(token, str):
                return token
        return default

    def argument(self, name: str, default: str) -> str:
        """A token that the processor's own file names."""
        return replace(self, tokenizer=self.processor).token(name, default)

    def refuse(self, key: str, wanted: str, value: Any) -> NoReturn:
        found = json.dumps(value, default=repr)[:100]
        if key in self.overrides:
            raise SetupError(f"{FLAG}: {key} must be {wanted} for {self.name}, not {found}")
        raise UnknownProcessor(
            f"the model's processor, {self.name}, has {key} {found}, "
            f"and we can count its tokens only with {wanted}"
        )

    def build(
        self,
        expand: Callable[[int, int], str],
        placeholder: str,
        embed: str,
        markers: Collection[str] = (),
        /,
        **effective: Any,
    ) -> ImageProcessor:
        return ImageProcessor(
            name=self.name,
            placeholder=placeholder,
            embed=embed,
            markers=frozenset(markers),
            settings=effective,
            expand=expand,
        )
