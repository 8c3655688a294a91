"""Warns where vLLM, given the same files, writes its prompts with something else than we do."""

import logging

from render_serve.render.loading.model_files import ModelFiles, read_json
from render_serve.render.options import RenderOptions

logger = logging.getLogger(__name__)

# As of vLLM 0.36. Its other bundled templates are for models without one, which we refuse.
_OVERRIDDEN_TYPES = ("shieldgemma2", "siglip", "siglip2")
_CODED_ARCHITECTURES = (
    *("Alpamayo2Super", "DeepseekV32For", "DeepseekV4For", "DeepseekV41For", "ErgoForCausalLM"),
    *("HYV4VLFor", "Inkling", "KimiK3", "MoonshotKimiaFor", "Qwen4MoeForConditionalGeneration"),
)


def warn_of_vllms_template(files: ModelFiles, options: RenderOptions) -> None:
    """For a model whose prompt we write with a template."""
    if _has_code(files):
        logger.warning(
            "--match vllm: vLLM writes this model's prompts with code, not with the chat template, "
            "so its IDs may differ. Start vLLM with --tokenizer-mode hf."
        )
    elif options.chat_template is None and (other := _preferred(files)):
        logger.warning(
            "--match vllm: vLLM prefers %s to the tokenizer's chat template, so its IDs may "
            "differ. Give both the same --chat-template.",
            other,
        )


def _has_code(files: ModelFiles) -> bool:
    names = files.config.get("architectures")
    if isinstance(names, list) and any(str(n).startswith(_CODED_ARCHITECTURES) for n in names):
        return True
    mistrals = (*files.folder.glob("tekken.json"), *files.folder.glob("tokenizer.model.v*"))
    return bool(mistrals) and any(files.folder.glob("consolidated*.safetensors"))


def _preferred(files: ModelFiles) -> str | None:
    if files.config.get("model_type") in _OVERRIDDEN_TYPES:
        return "a file in its transformers_utils/chat_templates"
    processors = read_json(files.folder / "chat_template.json").get("chat_template")
    if isinstance(processors, str) and processors != files.templates.get("default"):
        return "chat_template.json, for requests without tools,"
    return None
