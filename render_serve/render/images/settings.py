"""An image processor's settings, from the model's files and the operator's overrides."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from render_serve.protocol.errors import SetupError
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor

FLAG = "--mm-processor-kwargs"
_MOST_TOKENS = 1 << 20  # For one image. The largest default is 16,384.


def bounded(tokens: int) -> int:
    if tokens > _MOST_TOKENS:
        raise ValueError(f"would take {tokens} tokens, and one image may take {_MOST_TOKENS}")
    return tokens


@dataclass(kw_only=True)
class Settings:
    """Each reader takes an override, or else the file's value, or else the class's default.

    A bad override raises `SetupError`. A bad value in a file raises `UnknownProcessor`, since
    the model can still serve text. `saved` names the file's object if it is not `image`.
    """

    name: str  # The processor's class.
    config: Mapping[str, Any]
    tokenizer: Mapping[str, Any]
    processor: Mapping[str, Any]  # The processor's own arguments.
    image: Mapping[str, Any]  # Its image processor's.
    overrides: Mapping[str, Any]
    read: set[str] = field(default_factory=set)  # The keys that an override may have.

    def value(self, key: str, default: Any, saved: Mapping[str, Any] | None = None) -> Any:
        self.read.add(key)
        found = (self.overrides.get(key), (self.image if saved is None else saved).get(key))
        return next((value for value in found if value is not None), default)

    def number(
        self, key: str, default: Any, saved: Mapping[str, Any] | None = None, *, most: int = 4096
    ) -> int:
        return self.checked(key, self.value(key, default, saved), most)

    def checked(self, key: str, value: Any, most: int, least: int = 1) -> int:
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            self.refuse(key, f"a whole number from {least} to {most}", value)
        return int(value)

    def switch(self, key: str, default: bool, saved: Mapping[str, Any] | None = None) -> bool:
        return bool(self.choice(key, default, (True, False), saved))

    def choice(
        self, key: str, default: Any, among: Collection[Any], saved: Mapping[str, Any] | None = None
    ) -> Any:
        value = self.value(key, default, saved)
        if not any(type(value) is type(one) and value == one for one in among):
            self.refuse(key, " or ".join(map(json.dumps, among)), value)
        return value

    def sides(self, key: str, default: Mapping[str, int], *, most: int = 1 << 16) -> list[int]:
        """The values of an object such as `size`, which must have the keys of `default`."""
        value = self.value(key, default)
        if isinstance(value, int) and "height" in default:
            value = dict.fromkeys(default, value)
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

    def refuse(self, key: str, wanted: str, value: Any) -> NoReturn:
        found = json.dumps(value, default=repr)[:100]
        if self.overrides.get(key) is not None:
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
