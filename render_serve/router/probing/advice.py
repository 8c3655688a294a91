"""Which of our options are likely to close the gap to a stock engine."""

from collections.abc import Set
from typing import NamedTuple

from render_serve.protocol.rendered import Feature
from render_serve.render.options import RenderOptions
from render_serve.router.probing.peer import EngineKind

_LOADS_WITH_TRANSFORMERS = (EngineKind.SGLANG, EngineKind.TRTLLM, EngineKind.UNKNOWN)


class Trial(NamedTuple):
    option: str
    value: str

    @property
    def flags(self) -> str:
        return f"--{self.option.replace('_', '-')} {self.value}"


def flags_to_try(kind: EngineKind, options: RenderOptions, failed: Set[Feature]) -> list[Trial]:
    trials = []
    if kind is EngineKind.VLLM and failed:
        trials.append(Trial("match", "vllm"))
    else:
        if Feature.TEXT in failed and kind in _LOADS_WITH_TRANSFORMERS:
            trials.append(Trial("tokenizer_loader", "transformers"))
        if Feature.CONTROL_TEXT in failed:
            trials.append(Trial("control_tokens", "parse"))
    return [trial for trial in trials if getattr(options, trial.option) != trial.value]
