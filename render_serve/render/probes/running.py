"""Puts a request body of any dialect through a renderer."""

import datetime
from typing import TYPE_CHECKING

from render_serve.fingerprint.tokens import Piece
from render_serve.protocol.conversation import Completion, Json, Prompt
from render_serve.protocol.errors import RenderError
from render_serve.render.dialects.chat import read_chat
from render_serve.render.probes.probe import CHAT, COMPLETIONS

if TYPE_CHECKING:
    from render_serve.render.renderer import Renderer


def body_ids(renderer: "Renderer", path: str, body: Json, date: datetime.date) -> list[int]:
    """The IDs of the body's first prompt, whatever its length. Raises `RenderError`."""
    prompt: Prompt
    if path == COMPLETIONS:
        special = body.get("add_special_tokens") is not False
        prompt = Completion(prompt=body["prompt"], add_special_tokens=special)
    elif path == CHAT:
        prompt = read_chat(body).prompts[0]
    else:
        raise RenderError(f"no dialect reads {path}")
    return renderer.render_prompt(prompt, date=date, check_length=False).token_ids


def piece_reader(renderer: "Renderer") -> Piece:
    """Gives each ID's own text. Another engine's IDs may lie outside our vocabulary."""
    backend = renderer.tokenizer.backend
    # Decoders drop the first token's leading space, so each token is decoded behind a letter.
    lead = backend.encode("a", add_special_tokens=False).ids[:1]
    skip = len(backend.decode(lead, skip_special_tokens=False))

    def piece(token_id: int) -> str:
        if not 0 <= token_id < 1 << 32 or backend.id_to_token(token_id) is None:
            return f"<{token_id}>"
        return backend.decode([*lead, token_id], skip_special_tokens=False)[skip:]

    return piece
