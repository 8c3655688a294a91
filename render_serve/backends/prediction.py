"""Our own template and tokenizer, for an engine's `predict` to handle as that engine would."""

import dataclasses
import datetime

from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import RenderError, SetupError
from render_serve.render.loading.tokenizer import ModelTokenizer, load_tokenizer
from render_serve.render.templates.template import ChatTemplate


class Imitation:
    """It only ever changes what goes into the template, so it cannot excuse another template."""

    def __init__(self, model: ServedModel, loader: str) -> None:
        """With the model's own loader it shares its tokenizer. Raises `SetupError`."""
        ours = model.renderer
        tokenizer = ours.tokenizer
        if loader != ours.options.tokenizer_loader:
            tokenizer = _reloaded(model, loader)
        self.renderer = ours.matching_vllm(tokenizer)
        self.model = dataclasses.replace(model, renderer=self.renderer)

    def like_vllm(self, probe: Probe, date: datetime.date) -> list[int]:
        """The IDs under `--match vllm`. It knows every API, and the formats that are code."""
        return probe.ids(self.model, date)

    def template(self, has_tools: bool) -> ChatTemplate:
        """The one that transformers would choose. Raises `RenderError`."""
        templates = self.renderer.templates
        if found := (has_tools and templates.get("tool_use")) or templates.get("default"):
            return found
        raise RenderError("the model has no default chat template")

    def text(self, template: ChatTemplate, variables: Json, date: datetime.date) -> str:
        """`variables` go over the special tokens and the default kwargs. Raises `RenderError`."""
        options, tokenizer = self.renderer.options, self.renderer.tokenizer
        usual = {"tools": None, "documents": None, **tokenizer.special_tokens}
        defaults = options.default_chat_template_kwargs or {}
        return template.render({**usual, **defaults, **variables}, options.date or date)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Control-token text becomes control tokens, whoever wrote it."""
        encoded = self.renderer.encoder.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoded.ids.tolist()
        return ids


def joined_text(content: str | list[Json | str]) -> str:
    """A message's text, with a newline between those parts that have any."""
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (p if isinstance(p, str) else p.get("text") for p in content)))


def _reloaded(model: ServedModel, loader: str) -> ModelTokenizer:
    """The files may have changed since we read them, and what we read then is what counts."""
    renderer, ours = model.renderer, model.renderer.tokenizer
    options = dataclasses.replace(renderer.options, tokenizer_loader=loader)  # type: ignore[arg-type]
    other = load_tokenizer(renderer.files, options, renderer.extension.make_tokenizer)
    if any(other.id_to_token(i) != ours.id_to_token(i) for i in range(ours.vocab_size)):
        raise SetupError(f"--tokenizer-loader {loader} gives another vocabulary")
    return dataclasses.replace(
        other, special_tokens={**other.special_tokens, **ours.special_tokens}
    )
