"""Checks and cuts a prompt's token IDs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget
from render_serve.render.adapt.plan import Notes

# Text has about four characters a token, so prompts that fit are seldom counted twice.
_SUSPECT_CHARS_PER_TOKEN = 8
_SLICE_CHARS = 1 << 16
# A cut changes only the tokens around it, and adds far fewer than this.
_CUT_TOKENS = 256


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
        _refuse_length(str(count), limit, param)


class Screen(NamedTuple):
    """Refuses a text that is sure to pass the context or the budget, without encoding it all."""

    count: Callable[[str], int]  # The tokens in a slice of the text.
    context: int | None
    param: str

    def suspects(self, chars: int) -> bool:
        """Whether a text of this length is likely to be far past the context."""
        if self.context is None:
            return False
        return chars > _SUSPECT_CHARS_PER_TOKEN * max(self.context, _SLICE_CHARS // 4)

    def check(self, text: str) -> None:
        affordable = budget.left() // budget.TOKEN_BYTES
        context = self.context if self.suspects(len(text)) else None
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARS):
            most = (len(text) - start) * (1 if text.isascii() else 4)  # A token for each byte.
            if context is None and tokens + most <= affordable:
                return
            tokens += max(self.count(text[start : start + _SLICE_CHARS]) - _CUT_TOKENS, 0)
            if context is not None and tokens > context:
                _refuse_length(f"more than {tokens}", context, self.param)
            if tokens > affordable:
                budget.refuse("the prompt's tokens", self.param)


def _refuse_length(count: str, limit: int, param: str) -> NoReturn:
    # Agent clients look for these words to know that they should shorten their history.
    raise RenderError(
        f"This model's maximum context length is {limit} tokens. The prompt is too long: it "
        f"has {count} tokens, and the reply needs at least 1.",
        param=param,
    )
