"""Picks the next token of each sequence in a batch."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.draws import SETTINGS, Settings
from render_serve.kernels.interface import Kernels
from render_serve.kernels.transfers import download, upload
from render_serve.protocol.engine import IMPOSSIBLE, Logprob, PositionLogprobs, SamplingParams


class Picks(NamedTuple):
    tokens: list[int]  # Negative for a row whose logits are not finite.
    logprobs: dict[int, PositionLogprobs]  # By row, for those that ask.


class Draws(NamedTuple):
    tokens: Tensor  # Int32 on the logits' device, and always inside the vocabulary.
    result: Callable[[], Picks]  # Waits for these draws, and for no work that was queued later.


def draw(logits: Tensor, states: Sequence[SamplingState], kernels: Kernels) -> Draws:
    """Starts on a token for each row. Changes `logits`, and reads `states` only before it ends."""
    logits, (rows, size), settings = logits.contiguous(), logits.shape, settings_of(states)
    asking = [row for row, state in enumerate(states) if state.params.logprobs is not None]
    if asking:
        asking.sort(key=lambda row: states[row].reports_processed)
        index = upload(np.array(asking), logits.device)
        reported = logits.index_select(0, index)
    if edits := [state.edit(row, size) for row, state in enumerate(states) if state.adjusts_logits]:
        kernels.edit_logits(logits, edits)
    drawn = kernels.draw(logits, settings)
    tokens = drawn[0]
    if not asking:
        marked = download(drawn[1])
        return Draws(tokens, lambda: Picks(marked().tolist(), {}))

    if processed := [row for row in asking if states[row].reports_processed]:
        first = len(asking) - len(processed)
        scaled = torch.index_select(logits, 0, index[first:], out=reported[first:])
        _filter(scaled, settings[processed], drawn[2].view(torch.float32)[index[first:]])
    counts = [states[row].params.logprobs or 0 for row in asking]
    scores = _scores(reported, tokens[index], max(counts))
    both = download(torch.cat([drawn[1], scores.view(-1)]))

    def result() -> Picks:
        words = both()
        reports = _reports(words[rows:].reshape(len(asking), -1), counts)
        return Picks(words[:rows].tolist(), dict(zip(asking, reports, strict=True)))

    return Draws(tokens, result)


def settings_of(states: Sequence[SamplingState]) -> Settings:
    settings = np.frombuffer(bytearray().join([state.settings for state in states]), SETTINGS)
    settings["position"] = [state.position for state in states]
    return settings


def warm_up(kernels: Kernels, vocab_size: int) -> None:
    """Compiles and loads what `draw` can launch, which would otherwise stop every stream."""
    params = SamplingParams(
        top_k=2, top_p=0.5, logit_bias={0: 1}, logprobs=1, logprobs_mode="processed_logprobs"
    )
    state = SamplingState(params, np.zeros(1, np.uint32), ())
    draw(torch.zeros((1, vocab_size), device=kernels.device), [state], kernels)


def score(logits: Tensor, tokens: Sequence[int], counts: Sequence[int]) -> list[PositionLogprobs]:
    """Each row's token with its logprob and rank, beside the `counts[row]` likeliest ones.

    It waits for the device.
    """
    scores = _scores(logits, upload(np.array(tokens, np.int32), logits.device), max(counts))
    return _reports(download(scores)(), counts)


def _filter(logits: Tensor, settings: Settings, floors: Tensor) -> None:
    """Makes the logits, in place, those that the tokens were drawn from."""
    coldness = np.where(settings["coldness"], settings["coldness"], np.float32(1))
    logits.masked_fill_(logits < floors[:, None], -torch.inf)
    logits.sub_(logits.amax(1, keepdim=True)).mul_(upload(coldness[:, None], logits.device))


def _scores(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """In each int32 row: how many tokens beat its own, then IDs and logprobs, its own first."""
    logprobs, tokens = logits.log_softmax(1), tokens[:, None]
    own = logprobs.gather(1, tokens.long())
    likelier = (logprobs > own).sum(1, keepdim=True, dtype=torch.int32)
    values, ids = logprobs.topk(min(count, logits.shape[1]))
    bits = torch.cat([own, values], 1).view(torch.int32)
    return torch.cat([likelier, tokens, ids.int(), bits], 1)


def _reports(scores: npt.NDArray[np.int32], counts: Sequence[int]) -> list[PositionLogprobs]:
    middle = scores.shape[1] // 2 + 1
    words, logprobs = scores[:, :middle].tolist(), scores.view(np.float32)[:, middle:].tolist()
    return [
        PositionLogprobs(
            Logprob(token, own if math.isfinite(own) else IMPOSSIBLE, likelier + 1),
            [
                Logprob(*entry)
                for entry in zip(ids, values, range(1, count + 1), strict=False)
                if math.isfinite(entry[1])
            ],
        )
        for (likelier, token, *ids), (own, *values), count in zip(
            words, logprobs, counts, strict=True
        )
    ]
