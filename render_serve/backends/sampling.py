"""Sampling parameters, in the forms that stock engines share."""

import re

from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import SamplingParams, StructuredOutputs


def shared_sampling(sampling: SamplingParams, *names: str) -> Json:
    """The fields that every engine names as OpenAI does, and any others that are asked for.

    All are sent, even at their defaults, since each engine has defaults of its own.
    """
    common = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
    fields = {name: getattr(sampling, name) for name in (*common, "ignore_eos", *names)}
    return {name: value for name, value in fields.items() if value is not None}


def logit_bias(sampling: SamplingParams) -> Json:
    bias = {str(token): value for token, value in sampling.logit_bias.items()}
    return {"logit_bias": bias} if bias else {}


def regex(shape: StructuredOutputs) -> str | None:
    if shape.choice is None:
        return shape.regex
    # `re.escape` also escapes spaces, which not every grammar engine accepts.
    words = (re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", word) for word in shape.choice)
    return f"({'|'.join(words)})"
