"""The fields for trainers: a prefix of token IDs to keep, and the assistant's mask."""

from collections.abc import Sequence

from render_serve.dialects.fields import Fields, id_array
from render_serve.protocol.conversation import Json, Message
from render_serve.protocol.errors import refuse
from render_serve.protocol.rendered import KeptPrefix, Rendered, Segment
from render_serve.render import budget

PREFIX, MASK = "prefix_token_ids", "return_assistant_tokens_mask"


def read_prefix(body: Fields, key: str = PREFIX) -> KeptPrefix | None:
    """The renderer checks the IDs against the vocabulary and the messages."""
    if (value := body.json.get(key)) is None:
        return None
    ids = id_array(value, body.param(key))
    return KeptPrefix((Segment(ids),)) if len(ids) else None


def refuse_training_fields(body: Fields, why: str) -> None:
    if read_prefix(body):
        refuse(body.param(PREFIX), f"is not supported: {why}")
    body.unsupported(MASK, why=why)


def is_finished_sample(body: Fields, messages: Sequence[Message]) -> bool:
    """Whether a last message of the assistant's is there to be learnt, and not to be answered."""
    if not (body.flag(MASK) and messages and messages[-1].role == "assistant"):
        return False
    stated = (body, body.child("chat_template_kwargs"))
    return all(fields.json.get("add_generation_prompt") is None for fields in stated)


def write_mask(rendered: Rendered) -> Json:
    """Empty unless it was asked for."""
    if (mask := rendered.assistant_tokens_mask) is None:
        return {}
    spans = rendered.message_spans or ()
    budget.require(len(spans) * budget.VARIABLE_BYTES, "the spans of the messages", MASK)
    return {"assistant_tokens_mask": mask, "message_spans": [span._asdict() for span in spans]}
