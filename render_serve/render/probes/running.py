"""Puts a request body of any dialect through a renderer."""

import datetime
from typing import TYPE_CHECKING

from render_serve.fingerprint.tokens import Piece
from render_serve.protocol.conversation import Json
from render_serve.render.dialects.fields import Rules
from render_serve.render.dialects.table import read_request

if TYPE_CHECKING:
    from render_serve.render.renderer import Renderer


def body_ids(renderer: "Renderer", path: str, body: Json, date: datetime.date) -> list[int]:
    """The IDs of the body's first prompt, whatever its length. Raises `RenderError`."""
    rules = Rules(match_vllm=renderer.options.match == "vllm")
    prompt = read_request(path, body, rules).prompts[0]
    return renderer.render_prompt(prompt, date=date, check_length=False).token_ids


def piece_reader(renderer: "Renderer") -> Piece:
    """Gives each ID's own text. Another engine's IDs may lie outside our vocabulary."""
    tokenizer = renderer.tokenizer
    # Decoders drop the first token's leading space, so each token is decoded behind a letter.
    letter = tokenizer.token_to_id("a")
    lead = [] if letter is None else [letter]
    skip = len(tokenizer.decode(lead))

    def piece(token_id: int) -> str:
        known = 0 <= token_id < tokenizer.vocab_size
        return (known and tokenizer.decode([*lead, token_id])[skip:]) or f"<{token_id}>"

    return piece
