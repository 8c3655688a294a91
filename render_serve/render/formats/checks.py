"""What a format that builds its own prompt refuses, or warns of."""

from collections.abc import Collection, Sequence

from render_serve.protocol.conversation import Conversation, Json, Message, Notice, Notices
from render_serve.protocol.errors import RenderError, refuse

REASONING_DROPPED = Notice("reasoning_dropped", "This format leaves out some earlier reasoning.")


def message_tools(message: Message) -> Sequence[Json]:
    tools = (message.extra or {}).get("tools")
    return [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else ()


def check(
    conversation: Conversation,
    name: str,
    roles: Collection[str],
    kwargs: Collection[str] = (),
    tool_roles: Collection[str] = (),
) -> Notices:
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
    sent = conversation.chat_template_kwargs
    unread = [f"chat_template_kwargs.{key}" for key in sent if key not in kwargs]
    if any(message.extra and "task" in message.extra for message in messages):
        unread.append("a message's task")
    notes = Notices()
    if unread:
        param = unread[0] if "." in unread[0] else "messages"
        notes.add("setting_unused", f"{name} never reads {', '.join(unread[:20])}.", param)
    if any(message.name and message.role != "tool" for message in messages):
        notes.add("name_dropped", f"{name} has no place for a speaker's name.")
    if any(m.extra and m.extra.get("tools") and m.role not in tool_roles for m in messages):
        notes.add("tool_text_dropped", f"{name} has no place for a message's tools.")
    if conversation.documents:
        notes.add("documents_dropped", f"{name} has no place for documents.", "documents")
    return notes
