"""Tells weights apart by the logprobs that they give after fixed prompts. It does no I/O.

Each prompt gets one token, so nothing depends on which token was picked, and no engine has to hold
the logits of a whole prompt. A change to the prompts or to `distance` needs a new `TOLERANCE`:
`benchmarks/spot_check.py` measures it.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from render_serve.dialects.registry import CHAT
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import PROBE_DATE, Probe, turn
from render_serve.protocol.engine import IMPOSSIBLE, PositionLogprobs, SamplingParams
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import TokenIds

# For each prompt, the logprobs of the likeliest next tokens, by ID.
Reading: TypeAlias = Sequence[Mapping[int, float]]

TOLERANCE = 0.2  # In nats.
_TOP = 20  # vLLM refuses more by default.
_FEWEST_SHARED = 5
_FARTHEST = 2.0  # No one prompt counts for more.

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
    """In the model's chat format if it has one, since that is what most fine-tunes train on."""
    return [_prompt(model, question, opening) for question, opening in _TEXTS]


def _prompt(model: ServedModel, question: str, opening: str) -> TokenIds:
    encode = model.renderer.encoder.encode
    chat = Probe("spot-check", None, CHAT.path, {"messages": [turn("user", question)]})
    try:
        asked = chat.ids(model, PROBE_DATE)
    except RenderError:
        return encode(f"{question}\n{opening}", add_special_tokens=True).ids
    return np.array([*asked, *encode(opening, add_special_tokens=False).ids], np.uint32)


def likeliest(position: PositionLogprobs) -> dict[int, float] | None:
    """None if too few are possible to compare, as when a server has cut them by top_k."""
    entries = (position.chosen, *position.top[:_TOP])
    found = {e.token_id: e.logprob for e in entries if IMPOSSIBLE < e.logprob < math.inf}
    return found if len(found) >= _FEWEST_SHARED else None


def distance(a: Reading, b: Reading) -> float:
    """By how many nats a likely token's logprob typically differs."""
    return statistics.fmean(map(_gap, a, b))


def _gap(a: Mapping[int, float], b: Mapping[int, float]) -> float:
    gaps = [logprob - b[token] for token, logprob in a.items() if token in b]
    if len(gaps) < _FEWEST_SHARED:
        return _FARTHEST
    # A shift that all tokens share does not count, so a server may as well report logits.
    shift = statistics.median(gaps)
    return min(statistics.fmean([abs(gap - shift) for gap in gaps]), _FARTHEST)
