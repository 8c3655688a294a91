"""The Responses API's `truncation: "auto"`: whole turns go, from the oldest on."""

import dataclasses

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation


def reply_room(call: Call, context: int) -> int:
    """The tokens to leave free for the reply."""
    asked: int | None = call.sampling.get("max_tokens")
    return max(1, min(asked, context // 2) if asked else context // 8)


def cut_points(call: Call) -> list[int]:
    """The messages at which a shorter history may begin. A result stays with its call."""
    messages = _conversation(call).messages
    return [i for i, message in enumerate(messages) if message.role in ("user", "assistant")][1:]


def trimmed(call: Call, start: int) -> Call:
    """The history from `start` on, with all instructions and the request that it answers."""
    conversation = _conversation(call)
    messages = conversation.messages
    kept = [i for i in range(start) if messages[i].role in ("system", "developer")]
    kept += [i for i in range(start + 1) if messages[i].role == "user"][-1:]
    kept = sorted({*kept, *range(start, len(messages))})
    return dataclasses.replace(
        call,
        prompts=[dataclasses.replace(conversation, messages=[messages[i] for i in kept])],
        sources=call.sources._replace(messages=[call.sources.messages[i] for i in kept]),
    )


def _conversation(call: Call) -> Conversation:
    (prompt,) = call.prompts
    assert isinstance(prompt, Conversation)
    return prompt
