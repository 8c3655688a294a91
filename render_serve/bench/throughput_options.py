"""The workload of `bench throughput`. This module does not import torch."""

from dataclasses import dataclass

from render_serve.protocol.flags import option, positive_int


def _temperature(text: str) -> float:
    if not 0 <= float(text) <= 100:
        raise ValueError(f"{text!r} is not between 0 and 100")
    return float(text)


@dataclass(frozen=True, kw_only=True)
class ThroughputOptions:
    num_prompts: int = option(16, "Random prompts, all sent at once.", parse=positive_int)
    input_len: int = option(128, "Tokens in each prompt.", parse=positive_int)
    output_len: int = option(64, "Tokens to generate for each prompt.", parse=positive_int)
    temperature: float = option(0.0, "Sampling temperature.", parse=_temperature, metavar="X")
    tokenize: bool = option(False, "Start from text, and count the time to encode it.")
    detokenize: bool = option(False, "Turn each new token into text, and count the time.")
    rounds: int = option(3, "Timed runs after a warm-up; the median is shown.", parse=positive_int)
    json: bool = option(False, "Print JSON.")
