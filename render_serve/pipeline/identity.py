"""Works out a renderer's fingerprint."""

import copy
import dataclasses
import unicodedata
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jinja2
import tokenizers

from render_serve.fingerprint.facts import (
    Encoding,
    encoding_facts,
    identify_template,
    vocabulary_facts,
)
from render_serve.fingerprint.manifest import Facts, Manifest, Samples, hash_value, json_text
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import FIXED_PROBES, PROBE_DATE
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render.adapt.traits import RULES_VERSION
from render_serve.render.adapt.vllm_profile import VLLM_RULES_VERSION
from render_serve.render.formats.extension import Extension
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import PromptRenderer
from render_serve.reply.reply_format import ReplyFormat

# These count by what they load, so two ways to load the same thing give one digest.
COUNTED_BY_EFFECT = (
    "tokenizer_loader",
    "prompt_format",
    "chat_template",
    "default_chat_template_kwargs",
    "mm_processor_kwargs",
)
# Any other counts only when it is set, so that a new option leaves existing digests alone.
_ALWAYS_LISTED = ("control_tokens", "match", "truncation_side")


def build_manifest(renderer: PromptRenderer, replies: ReplyFormat) -> Manifest:
    tokenizer, extension, options = renderer.tokenizer, renderer.extension, renderer.options
    if tokenizer.backend is None:
        vocabulary: Facts = {"size": str(tokenizer.vocab_size)}
        encoding = Encoding({}, "the tokenizer exists only as Python code")
    else:
        vocabulary = vocabulary_facts(tokenizer.backend)
        encoding = encoding_facts(tokenizer.backend)
    templates = {
        name: identify_template(template.source, like_vllm=options.match == "vllm")
        for name, template in renderer.templates.items()
    }
    ids, stopped = _run_probes(renderer, replies)
    if renderer.cut_short and not stopped:
        # What it learned of the template, and so its IDs, would depend on the limit or the load.
        stopped = f"studying the template met a limit: {renderer.cut_short}"
    parts = {
        "vocabulary": vocabulary,
        "encoding": encoding.facts,
        "templates": {name: template.hash for name, template in templates.items()},
        "variables": _json_facts(tokenizer.special_tokens),
        "kwargs": _json_facts(options.default_chat_template_kwargs or {}),
        "options": option_facts(options),
        "extension": _extension_facts(extension),
        "rules": _rules_facts(options),
        "behaviour": {
            probe.name: hash_value(ids[probe.name]) if probe.name in ids else "refused"
            for probe in FIXED_PROBES
        },
    }
    if renderer.image_facts:  # Only then, so that a text-only model keeps its digest.
        parts["images"] = _json_facts(renderer.image_facts)
    random = [name for name, template in templates.items() if not template.repeatable]
    gap = encoding.gap or stopped or (f"the template {random[0]!r} is random" if random else None)
    pieces = {i: tokenizer.piece(i) for i in sorted({i for sample in ids.values() for i in sample})}
    return Manifest(parts, gap is None, _info(renderer, gap), Samples(ids, pieces))


def option_facts(options: RenderOptions) -> dict[str, str]:
    facts = {}
    for field in dataclasses.fields(options):
        shapes_prompt = field.metadata.get("shapes_prompt")
        if shapes_prompt is None:
            raise TypeError(f"the renderer option {field.name} does not declare shapes_prompt")
        value = getattr(options, field.name)
        listed = value != field.default or field.name in _ALWAYS_LISTED
        if shapes_prompt and listed and field.name not in COUNTED_BY_EFFECT:
            plain = isinstance(value, bool | list | tuple | dict)
            facts[field.name] = json_text(value, sort_keys=False) if plain else str(value)
    return facts


def _rules_facts(options: RenderOptions) -> Facts:
    facts = {"version": str(RULES_VERSION)}
    return {**facts, "vllm": str(VLLM_RULES_VERSION)} if options.match == "vllm" else facts


def _extension_facts(extension: Extension) -> Facts:
    facts = {"name": extension.name, "version": str(extension.version)}
    # A plug-in may take a built-in format's name, or inherit "none". Its package tells them apart.
    package = type(extension).__module__.partition(".")[0]
    return facts if package == "render_serve" else {**facts, "package": package}


def _json_facts(variables: Mapping[str, Any]) -> Facts:
    # The order of the variables means nothing. The order inside a value does: `tojson` shows it.
    return {name: json_text(variables[name], sort_keys=False) for name in sorted(variables)}


def _run_probes(
    renderer: PromptRenderer, replies: ReplyFormat
) -> tuple[dict[str, list[int]], str | None]:
    """The IDs of the probes that render, and what limit stopped a probe, if any did."""
    # A pinned date is an option, and is counted there. The probes keep their own.
    unpinned = copy.copy(renderer)
    unpinned.options = dataclasses.replace(renderer.options, date=None)
    model, ids = ServedModel((), Manifest({}, complete=False), unpinned, replies), {}
    for probe in FIXED_PROBES:
        try:
            ids[probe.name] = probe.ids(model, PROBE_DATE)
        except LimitError as error:
            return ids, f"the probe {probe.name!r} met a limit: {error.message}"
        except RenderError:
            continue
    return ids, None


def _info(renderer: PromptRenderer, gap: str | None) -> Facts:
    folder, options = renderer.files.folder, renderer.options
    dated = renderer.extension.builds_prompt or any(
        "strftime_now" in template.source for template in renderer.templates.values()
    )
    by_transformers = options.tokenizer_loader == "transformers"
    info = {
        "model": renderer.files.name,
        "commit": folder.name if folder.parent.name == "snapshots" else None,
        "chat_template": None if options.chat_template is None else "given",
        "tokenizer_loader": str(options.tokenizer_loader),
        "max_model_len": str(renderer.max_model_len or "none"),
        "reads_date": "true" if dated else None,
        "incomplete": gap,
        "version.render-serve": version("render-serve"),
        "version.tokenizers": tokenizers.__version__,
        "version.jinja2": jinja2.__version__,
        "version.unicode": unicodedata.unidata_version,
        "version.transformers": version("transformers") if by_transformers else None,
    }
    return {name: value for name, value in info.items() if value is not None}
