"""Checks and cuts a prompt's token IDs."""

from collections.abc import Sequence

import numpy as np

from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import TokenIds
from render_serve.render.adapt.plan import Notes


def checked_ids(ids: Sequence[int], vocab_size: int) -> TokenIds:
    """The caller's own IDs as an array."""
    if len(ids) and not 0 <= min(ids) <= max(ids) < vocab_size:
        index = next(i for i, token_id in enumerate(ids) if not 0 <= token_id < vocab_size)
        raise RenderError(
            f"prompt[{index}] is outside the vocabulary, whose IDs run from 0 to {vocab_size - 1}",
            param="prompt",
        )
    return np.array(ids, dtype=np.uint32)


def truncate(ids: TokenIds, keep: int, side: str, limit: int | None, notes: Notes) -> TokenIds:
    if keep == -1:
        keep = len(ids) if limit is None else limit - 1
    elif keep < 1 or (limit is not None and keep > limit):
        most = "or more" if limit is None else f"to the context length, {limit}"
        raise RenderError(
            f"truncate_prompt_tokens must be -1, or from 1 {most}", param="truncate_prompt_tokens"
        )
    if len(ids) <= keep:
        return ids
    notes["truncated"] = f"Cut {len(ids) - keep} of the prompt's {len(ids)} tokens on the {side}."
    return ids[-keep:] if side == "left" else ids[:keep]


def check_fits(count: int, limit: int | None, param: str) -> None:
    if count == 0:
        raise RenderError("the prompt has no tokens", param=param)
    if limit is not None and count >= limit:
        # Agent clients look for these words to know that they should shorten their history.
        raise RenderError(
            f"This model's maximum context length is {limit} tokens. The prompt is too long: it "
            f"has {count} tokens, and the reply needs at least 1.",
            param=param,
        )
