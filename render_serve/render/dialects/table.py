"""The dialects, by the path on which each one generates."""

from collections.abc import Callable
from typing import NamedTuple

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json
from render_serve.render.dialects.chat import read_chat
from render_serve.render.dialects.completions import read_completion
from render_serve.render.dialects.fields import DEFAULT_RULES, Rules
from render_serve.render.dialects.messages import read_anthropic
from render_serve.render.dialects.responses import read_responses
from render_serve.render.dialects.writers.base import Reply, Writer
from render_serve.render.dialects.writers.chat import ChatWriter
from render_serve.render.dialects.writers.completions import CompletionWriter
from render_serve.render.dialects.writers.messages import MessagesWriter
from render_serve.render.dialects.writers.responses import ResponsesWriter


class Dialect(NamedTuple):
    path: str
    read: Callable[[Json, Rules], Call]
    writer: Callable[[Reply], Writer]
    id_prefix: str


CHAT = Dialect("/v1/chat/completions", read_chat, ChatWriter, "chatcmpl-")
COMPLETIONS = Dialect("/v1/completions", read_completion, CompletionWriter, "cmpl-")
RESPONSES = Dialect("/v1/responses", read_responses, ResponsesWriter, "resp_")
MESSAGES = Dialect("/v1/messages", read_anthropic, MessagesWriter, "msg_")
DIALECTS = {dialect.path: dialect for dialect in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}


def read_request(path: str, body: Json, rules: Rules = DEFAULT_RULES) -> Call:
    return DIALECTS[path].read(body, rules)
