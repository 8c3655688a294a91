"""Checks and cuts a prompt's token IDs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, Self

import numpy as np

from render_serve.protocol.conversation import Notices
from render_serve.protocol.errors import ContextOverflow, RenderError, refuse
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget

# Text has about four characters a token, so prompts that fit are seldom counted twice.
_SUSPECT_CHARS_PER_TOKEN = 8
_SLICE_CHARS = 1 << 16
# A cut changes only the tokens around it, and adds far fewer than this.
_CUT_TOKENS = 256


def checked_ids(ids: Sequence[int] | TokenIds, vocab_size: int, param: str = "prompt") -> TokenIds:
    """The caller's own IDs as an array."""
    ends = (ids.min(), ids.max()) if isinstance(ids, np.ndarray) and len(ids) else ids
    if len(ids) and not 0 <= min(ends) <= max(ends) < vocab_size:
        index = next(i for i, token_id in enumerate(ids) if not 0 <= token_id < vocab_size)
        why = f"is outside the vocabulary, whose IDs run from 0 to {vocab_size - 1}"
        raise RenderError(f"{param}[{index}] {why}", param=param)
    return np.array(ids, dtype=np.uint32)


def truncate(
    ids: TokenIds,
    keep: int,
    side: str,
    limit: int | None,
    notes: Notices,
    images: Iterable[ImageSpan] = (),
) -> TokenIds:
    """An image is kept whole or cut whole."""
    if keep == -1:
        keep = len(ids) if limit is None else limit - 1
    elif keep < 1 or (limit is not None and keep > limit):
        most = "or more" if limit is None else f"to the context length, {limit}"
        refuse("truncate_prompt_tokens", f"must be -1, or from 1 {most}")
    if len(ids) <= keep:
        return ids
    cut = len(ids) - keep if side == "left" else keep
    for image in (image for image in images if image.start < cut < image.end):
        keep = len(ids) - image.end if side == "left" else image.start
        if not keep:
            refuse("truncate_prompt_tokens", f"leaves only a part of the image at {image.param}")
    notes.add(
        "truncated",
        f"Cut {len(ids) - keep} of the prompt's {len(ids)} tokens on the {side}.",
        "truncate_prompt_tokens",
    )
    return ids[-keep:] if side == "left" else ids[:keep]


def images_within(images: Sequence[ImageSpan], start: int, count: int) -> list[ImageSpan]:
    """For a prompt that was cut to `count` tokens from `start` on."""
    moved = (image._replace(start=image.start - start, end=image.end - start) for image in images)
    return [image for image in moved if image.start >= 0 and image.end <= count]


def check_fits(count: int, limit: int | None, param: str) -> None:
    if count == 0:
        raise RenderError("the prompt has no tokens", param=param)
    if limit is not None and count >= limit:
        _refuse_length(count, limit, param, "the reply needs at least 1")


class LengthCheck(NamedTuple):
    """Refuses a text that is sure to pass the context or the budget, without encoding it all."""

    count: Callable[[str], int]  # The tokens in a slice of the text.
    context: int | None
    param: str
    image_chars: int = 0  # Their tokens are long, and are counted apart.

    def with_images(self, tokens: int, chars: int) -> Self:
        """Comes before their text is written."""
        if self.context is not None and tokens > self.context:
            _refuse_length(tokens, self.context, self.param, "that counts only its images")
        budget.require(tokens * budget.TOKEN_BYTES + chars, "the images' tokens", self.param)
        return self._replace(image_chars=chars)

    def suspects(self, chars: int) -> bool:
        """Whether a text of this length is likely to be far past the context."""
        if self.context is None:
            return False
        return chars > _SUSPECT_CHARS_PER_TOKEN * max(self.context, _SLICE_CHARS // 4)

    def check(self, text: str) -> None:
        affordable = budget.left() // budget.TOKEN_BYTES
        context = self.context if self.suspects(len(text) - self.image_chars) else None
        tokens, most = 0, 4 * len(text)  # At most a token for each byte.
        if most > affordable:
            most = budget.utf8_size(text)
        for start in range(0, len(text), _SLICE_CHARS):
            if context is None and tokens + most <= affordable:
                return
            piece = text[start : start + _SLICE_CHARS]
            tokens += max(self.count(piece) - _CUT_TOKENS, 0)
            most -= budget.utf8_size(piece)
            if context is not None and tokens > context:
                _refuse_length(tokens, context, self.param, "that counts only its start")
            if tokens > affordable:
                budget.refuse("the prompt's tokens", self.param)


def _refuse_length(count: int, limit: int, param: str, remark: str) -> NoReturn:
    # Agents shorten their history on these words. Claude Code also reads the two numbers.
    raise ContextOverflow(
        f"This model's maximum context length is {limit} tokens. The prompt is too long: "
        f"{count} tokens > {limit - 1} maximum, and {remark}.",
        param=param,
    )
