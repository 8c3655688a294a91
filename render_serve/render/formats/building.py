"""What the formats that build their own prompt have in common."""

from collections.abc import Collection

from render_serve.protocol.conversation import Conversation, Message, Notice
from render_serve.protocol.errors import RenderError, refuse

REASONING_DROPPED = Notice("reasoning_dropped", "This format leaves out some earlier reasoning.")


def text_parts(message: Message) -> list[str]:
    content = message.content
    if isinstance(content, str):
        return [content]
    return [part for part in content or () if isinstance(part, str)]


def opens_reply(conversation: Conversation) -> bool:
    """Whether the prompt ends with the header of a new assistant turn."""
    return (
        not conversation.continue_final_message and conversation.add_generation_prompt is not False
    )


def check(
    conversation: Conversation,
    name: str,
    roles: Collection[str],
    kwargs: Collection[str] = (),
    tool_roles: Collection[str] = (),
) -> list[Notice]:
    """Refuses what the format `name` cannot write, and names the options that it ignores.

    It reads the `kwargs`, and the `tools` of messages in `tool_roles`.
    """
    messages = conversation.messages
    for index, message in enumerate(messages):
        if message.role not in roles:
            refuse(f"messages[{index}].role", f"must be one of {', '.join(roles)} for {name}")
    last = messages[-1] if messages else None
    can_continue = last is not None and last.role == "assistant" and not last.tool_calls
    if conversation.continue_final_message and not can_continue:
        message_text = f"{name} can continue only an assistant message without tool calls"
        raise RenderError(message_text, param="continue_final_message")
    unread = [
        f"chat_template_kwargs.{key}"
        for key in conversation.chat_template_kwargs
        if key not in kwargs
    ]
    if any(message.extra and "task" in message.extra for message in messages):
        unread.append("a message's task")
    notices = []
    if unread:
        param = unread[0] if "." in unread[0] else "messages"
        notices.append(
            Notice("setting_unused", f"{name} never reads {', '.join(unread[:20])}.", param)
        )
    if any(message.name and message.role != "tool" for message in messages):
        notices.append(Notice("name_dropped", f"{name} has no place for a speaker's name."))
    if any(m.extra and m.extra.get("tools") and m.role not in tool_roles for m in messages):
        notices.append(Notice("tool_text_dropped", f"{name} has no place for a message's tools."))
    if conversation.documents:
        notices.append(
            Notice("documents_dropped", f"{name} has no place for documents.", "documents")
        )
    return notices
