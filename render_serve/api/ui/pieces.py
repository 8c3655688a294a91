"""The text and the kind of each token, as the inspector shows them."""

import functools
from collections.abc import Sequence

from render_serve.render.renderer import PromptRenderer

_BROKEN = "\ufffd"
_LONGEST_GROUP = 8


def token_pieces(renderer: PromptRenderer, ids: Sequence[int]) -> list[str]:
    """Tokens that split a character are shown together: the first has the text, the rest none."""
    pieces = list(map(functools.cache(renderer.tokenizer.piece), ids))
    for start, piece in enumerate(pieces):
        if not piece.endswith(_BROKEN):
            continue
        for end in range(start + 2, min(start + _LONGEST_GROUP, len(ids)) + 1):
            text = renderer.tokenizer.decode(ids[start:end])
            if _BROKEN not in text:
                pieces[start:end] = [text] + [""] * (end - start - 1)
                break
    return pieces


def token_kinds(renderer: PromptRenderer, ids: Sequence[int]) -> dict[str, str]:
    """By ID, for the added tokens among `ids`: "control" or "added"."""
    added, control = renderer.tokenizer.added_tokens, renderer.control_tokens
    return {
        str(i): "control" if added[i].content in control else "added" for i in added.keys() & ids
    }
