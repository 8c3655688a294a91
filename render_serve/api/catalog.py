"""Finds the model or the adapter that a request names."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn

from render_serve.dialects.fields import quoted
from render_serve.pipeline.model import ModelIdentity
from render_serve.protocol.errors import NotFound, refuse

_LISTED = 12  # Names in an error's message.


class Catalog:
    def __init__(self, models: Sequence[ModelIdentity]) -> None:
        """Base models come first. Their entries, and the adapters after them, change in place."""
        self._models = models
        self._base_count = sum(model.parent is None for model in models)
        self.has_several = self._base_count > 1
        self._indexed: Sequence[ModelIdentity] = ()
        self._places: dict[str, int] = {}

    @property
    def bases(self) -> Sequence[ModelIdentity]:
        return self._models[: self._base_count]

    def get(self, name: str) -> ModelIdentity | None:
        models, at = self._models, self._places.get(name)
        if at is not None and at < len(models) and name in models[at].names:
            return models[at]
        if self._indexed == models:  # It compares pointers, so an unknown name costs little.
            return None
        self._indexed = models[:]
        places = [(each, at) for at, model in enumerate(models) for each in model.names]
        self._places = dict(reversed(places))
        return models[self._places[name]] if name in self._places else None

    def split(self, name: str) -> tuple[ModelIdentity | None, str | None]:
        """The model of that name, or else the two parts of SGLang's `BASE:ADAPTER`."""
        if (model := self.get(name)) is not None:
            return model, None
        leads = (own for base in self.bases for own in base.names if name.startswith(f"{own}:"))
        lead = max(leads, key=len, default=None)  # `qwen:7b` may be served beside `qwen`.
        if lead is not None and (adapter := name[len(lead) + 1 :]):
            return self.get(lead), adapter
        return None, None

    def select(
        self, name: str | None, adapter: str | None, *, any_name: bool, any_adapter: bool
    ) -> ModelIdentity:
        """For a body's `model` and `lora_path`. Raises `NotFound` unless any of them will do."""
        model, suffix = self.split(name) if name else (None, None)
        if name and model is None and not any_name:
            self.refuse(name)
        named = suffix or (model and model.adapter)
        if named and adapter and named != adapter:
            refuse("lora_path", f"is {quoted(adapter)}, but model names {quoted(named)}")
        if not (adapter := suffix or adapter):
            return model or (as_adapter(self._models[0], name) if name else self._models[0])
        found = self.get(adapter)
        if found and (model is None or found is model or found.parent == model.base):
            return found
        model = model or self._models[0]
        if any_adapter:
            return as_adapter(model, adapter)
        why = f"{model.base} has no adapter {quoted(adapter)} here: /v1/models lists them"
        raise NotFound(why, param="model" if suffix else "lora_path")

    def refuse(self, name: str, param: str = "model") -> NoReturn:
        names = [own for model in self._models[: _LISTED + 1] for own in model.names]
        served = ", ".join(own[:200] for own in names[:_LISTED])
        more = " or another from /v1/models" if len(names) > _LISTED else ""
        why = f"the model {quoted(name)} is not served here: use {served}{more}"
        raise NotFound(why, param=param)


def as_adapter(base: ModelIdentity, name: str) -> ModelIdentity:
    """One that is taken on trust. A reply must name it, or its IDs would go to the base."""
    return (
        base if name in base.names else dataclasses.replace(base, names=(name,), parent=base.base)
    )
