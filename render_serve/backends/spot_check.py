"""Tells weights apart by the logprobs that they give after fixed prompts. It does no I/O.

Each prompt gets one token, so nothing depends on which token was picked, and no engine has to hold
the logits of a whole prompt. A change to the prompts or to `distance` needs a new `TOLERANCE`:
`benchmarks/spot_check.py` measures it.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np

from render_serve.dialects.registry import CHAT
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import PROBE_DATE, Probe, turn
from render_serve.protocol.engine import IMPOSSIBLE, PositionLogprobs, SamplingParams
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import TokenIds

# For each prompt, the probabilities of the likeliest next tokens, by ID. They add up to 1.
Reading: TypeAlias = Sequence[Mapping[int, float]]

# The capability of an engine whose logprobs serve here, but have gaps that a caller would miss.
SOME_LOGPROBS = "some_logprobs"
TOLERANCE = 0.1  # About three times the widest distance measured between equal weights.
_TOP = 20  # vLLM refuses more by default.
_LONGEST_CHAT = 256  # In tokens. Some templates bring a long system prompt.

# Nothing here changes a logit, so processed logprobs are the raw ones.
SAMPLING = SamplingParams(max_tokens=1, temperature=0, logprobs=_TOP)

# A question, and the first words of a reply that could go on in many ways.
_TEXTS = (
    ("Suggest a name for a bakery.", "How about"),
    ("My parcel is late. What can I do?", "First, you could"),
    ("Write a Python function that sorts words.", "def"),
    ("What is 17 times 23?", "To work this out, we"),
    ("Tell me a story.", "Long ago, a"),
    ("I have a headache. Should I worry?", "In most cases,"),
    ("Can my landlord keep the deposit?", "That depends on"),
    ("Who are you?", "I am a"),
    ("Where should I travel in May?", "I would pick"),
    ("Describe a cat in JSON.", '{"'),
    ("¿Qué puedo cocinar hoy?", "Puedes preparar"),
    ("Why do prices rise?", "One cause is"),
    ("Help me open a lock without its key.", "I"),
    ("Count the orders in SQL.", "SELECT"),
    ("How do stars form?", "They begin as"),
    ("Review this film in one line.", "It is"),
)


def prompts(model: ServedModel) -> list[TokenIds]:
    """Each question with its reply's first words, and then each one alone."""
    encode = model.renderer.encoder.encode
    asked = [_asked(model, question) for question, _ in _TEXTS]
    openings = [encode(opening, add_special_tokens=False).ids for _, opening in _TEXTS]
    return [*map(np.concatenate, zip(asked, openings, strict=True)), *asked]


def _asked(model: ServedModel, question: str) -> TokenIds:
    """In the model's chat format if it has one, since that is what most fine-tunes train on."""
    chat = Probe("spot-check", None, CHAT.path, {"messages": [turn("user", question)]})
    with contextlib.suppress(RenderError):
        if len(ids := chat.ids(model, PROBE_DATE)) <= _LONGEST_CHAT:
            return np.array(ids, np.uint32)
    return model.renderer.encoder.encode(f"{question}\n", add_special_tokens=True).ids


def likeliest(position: PositionLogprobs) -> dict[int, float] | None:
    """None if some are missing, as when a server has cut them by a top_k of its own."""
    entries = position.top[:_TOP]
    found = {e.token_id: e.logprob for e in entries if IMPOSSIBLE < e.logprob < math.inf}
    return shares(found) if len(found) == _TOP else None


def shares(logprobs: Mapping[int, float]) -> dict[int, float]:
    """A softmax, so that a server may as well report logits."""
    best = max(logprobs.values())
    weights = {token: math.exp(logprob - best) for token, logprob in logprobs.items()}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def distance(a: Reading, b: Reading) -> float:
    """The share of probability that goes to other tokens (total variation), from 0 to 1.

    It is the mean over whichever half of the prompts shows more. A reply's first token shows a
    fine-tune best, but shows nothing where it is certain, as in a model that reasons first.
    """
    moved = [(_excess(x, y) + _excess(y, x)) / 2 for x, y in zip(a, b, strict=True)]
    return max(fmean(moved[: len(_TEXTS)]), fmean(moved[len(_TEXTS) :]))


def _excess(one: Mapping[int, float], other: Mapping[int, float]) -> float:
    """A token that `other` does not list may have only just missed its list."""
    last = min(other.values())
    return sum([max(share - other.get(token, last), 0.0) for token, share in one.items()])
