"""Has the grammars' processes compute a step's masks while its forward pass runs."""

from concurrent.futures import wait

import torch

from render_serve.engine_worker.core.job import Chunk, Job
from render_serve.engine_worker.sampling.grammar import Grammar

_POLL_SECONDS = 0.0005


def ask_for_masks(chunks: list[Chunk]) -> None:
    for _, grammar in _constrained(chunks):
        grammar.ask()


def wait_for_masks(chunks: list[Chunk], end: torch.cuda.Event | None, seconds: float) -> None:
    """No mask is late before `end`, while a GPU is still running the pass."""
    jobs = _constrained(chunks)
    masks = {grammar.ask() for _, grammar in jobs}
    while masks and end and not end.query():  # type: ignore[no-untyped-call]
        masks = wait(masks, _POLL_SECONDS).not_done
    if due := [grammar.ask() for job, grammar in jobs if len(job.table.tokens) >= job.grace_from]:
        wait(due, seconds)


def _constrained(chunks: list[Chunk]) -> list[tuple[Job, Grammar]]:
    """The jobs that will need a mask after these chunks."""
    return [
        (job, grammar)
        for job, _, end in chunks
        if (grammar := job.active_grammar) and job.table.blocks and end == len(job.table.tokens)
    ]
