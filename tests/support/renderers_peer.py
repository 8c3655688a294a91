"""Prime Intellect's `renderers`, which has code for each family, beside our renderer."""

import copy
import functools
import json
from typing import Any, NamedTuple

from render_serve import Renderer
from tests.support.data import peer_package
from tests.support.family_models import family_folder

DATE = "2026-01-15"


class Family(NamedTuple):
    model: str  # For `family_folder`.
    vocabulary: str  # The makers' own, where a package has it.
    switch: str | None = "enable_thinking"  # What its config calls thinking, if that can be off.
    config: dict[str, Any] = {}  # noqa: RUF012
    more: tuple[str, ...] = ()  # Tokens that the package needs and the template does not spell.


_QWEN_MEDIA = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_GEMMA_MEDIA = ("<|image>", "<image|>")
_DEEPSEEK_TASKS = tuple(
    f"<｜{name}｜>"
    for name in ("latest_reminder", "action", "query", "authority", "domain", "title", "read_url")
)
_INKLING_MEDIA = (
    *("<|content_audio_input|>", "<|audio_end|>"),
    *("<|unused_200053|>", "<|unused_200054|>"),
)
# By the package's name for each.
FAMILIES = {
    "qwen3": Family("trl-qwen3", "Qwen3"),
    "qwen3.5": Family("trl-qwen3_5_think", "Qwen35", more=_QWEN_MEDIA),
    "glm-4.5": Family("trl-glm4moe", "Glm"),
    "glm-5.1": Family("GLM-5.2", "Glm"),
    "nemotron-3": Family("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "modern"),
    "minimax-m2": Family(
        "MiniMax-M2", "modern", None, {"model_identity": "You are a helpful assistant."}
    ),
    "kimi-k2": Family("Kimi-K2-Instruct", "KimiK2Instruct", None),
    "kimi-k2.5": Family("Kimi-K2.5", "KimiK25", "thinking"),
    "deepseek-r1": Family("trl-deepseekv3", "DeepSeekV3", None),
    "deepseek-v4": Family(
        "deepseek_v4", "DeepSeekV4", config={"reasoning_effort": "high"}, more=_DEEPSEEK_TASKS
    ),
    "llama-3": Family(
        "meta-llama-Llama-3.2-3B-Instruct", "modern", None, {"date_string": "15 Jan 2026"}
    ),
    "gemma4": Family("google-gemma-4-31B-it", "modern", more=_GEMMA_MEDIA),
    "gpt-oss": Family("gpt_oss", "modern", None, {"conversation_start_date": DATE}),
    "inkling": Family("inkling_mm_model", "O200kBaseChat", None, more=_INKLING_MEDIA),
}


def package():
    return peer_package("renderers", "RENDER_SERVE_TEST_RENDERERS")


@functools.lru_cache(maxsize=1)  # A pair with a real vocabulary takes half a gigabyte.
def _load(name, real):
    from transformers import PreTrainedTokenizerFast

    family = FAMILIES[name]
    folder = family_folder(family.model, family.vocabulary if real else "modern", family.more)
    ours = Renderer.from_pretrained(folder, date=DATE)
    if (folder / "tokenizer.json").exists():
        return ours, PreTrainedTokenizerFast.from_pretrained(folder)
    return ours, PreTrainedTokenizerFast(tokenizer_object=ours.tokenizer.backend)


class Pair:
    """Both renderers for a family, with one tokenizer. Messages and tools are in OpenAI's form.

    `real` takes the makers' vocabulary from `tml-renderers`, in place of SmolLM2's.
    """

    def __init__(self, name, thinking=True, real=False, **config):
        import pydantic

        family, renderers = FAMILIES[name], package()
        self.name = name
        self.ours, self.tokenizer = _load(name, real)
        switch = {family.switch: thinking} if family.switch else {}
        self.settings = {"chat_template_kwargs": switch} if switch else {}
        config = {"name": name, **family.config, **switch, **config}
        config = pydantic.TypeAdapter(renderers.RendererConfig).validate_python(config)
        self.theirs = renderers.create_renderer(self.tokenizer, config)

    def our_render(self, messages, tools=None, **fields):
        body = {"messages": messages, **({"tools": tools} if tools else {})}
        return self.ours.render(body | self.settings | fields)

    def their_render(self, messages, tools=None, add_generation_prompt=True):
        """Has `token_ids`, and beside them `message_indices`, `sampled_mask` and `is_content`."""
        return self.theirs.render(
            self._theirs(messages), tools=tools, add_generation_prompt=add_generation_prompt
        )

    def their_bridge(self, prompt_ids, sampled_ids, messages, new, tools=None):
        """The IDs after the last `new` of `messages` are added, or None if the package declines."""
        bridged = self.theirs.bridge_to_next_turn(
            list(prompt_ids), list(sampled_ids), self._theirs(messages)[-new:], tools=tools
        )
        return bridged and list(bridged.token_ids)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids):
        return self.tokenizer.decode(list(ids))

    def _theirs(self, messages):
        # It prints null content as "None" for GLM, and gives empty content a block for Inkling.
        return _in_their_form(messages, None if self.name == "inkling" else "", self.name)


def _in_their_form(messages, null, family):
    """The package has one name for reasoning, and wants parsed arguments and named results.

    Kimi's would show a result's name in place of its role.
    """
    messages, names = copy.deepcopy(messages), {}
    for message in messages:
        if "reasoning" in message:
            message["reasoning_content"] = message.pop("reasoning")
        message["content"] = message.get("content") or null
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if message["role"] == "tool" and message["tool_call_id"] in names and "kimi" not in family:
            message.setdefault("name", names[message["tool_call_id"]])
    return messages
