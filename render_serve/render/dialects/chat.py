"""Reads OpenAI chat completion requests."""

from typing import Any

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Conversation, Json, Media, Message, ToolCall
from render_serve.protocol.errors import RenderError


def read_chat(body: Json) -> Call:
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise RenderError("messages must be a list that is not empty", param="messages")
    conversation = Conversation(
        messages=[_message(message, f"messages[{i}]") for i, message in enumerate(messages)],
        tools=body.get("tools") or (),
        documents=body.get("documents"),
        add_generation_prompt=body.get("add_generation_prompt"),
        continue_final_message=bool(body.get("continue_final_message")),
        reasoning_effort=body.get("reasoning_effort"),
        chat_template=body.get("chat_template"),
        chat_template_kwargs=body.get("chat_template_kwargs") or {},
        cache_salt=body.get("cache_salt"),
    )
    return Call(prompts=[conversation], model=body.get("model"), stream=bool(body.get("stream")))


def _message(message: Any, param: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RenderError(f"{param} must be an object with a role", param=param)
    content = message.get("content")
    if isinstance(content, list):
        content = tuple(part.get("text", Media(part["type"], param)) for part in content)
    calls = tuple(
        ToolCall(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in message.get("tool_calls") or ()
    )
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return Message(
        message["role"], content, calls, reasoning, message.get("tool_call_id"), message.get("name")
    )
