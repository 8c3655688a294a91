"""The dialects, by the path on which each one generates."""

from collections.abc import Callable
from typing import NamedTuple

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json
from render_serve.render.dialects.chat import read_chat
from render_serve.render.dialects.completions import read_completion
from render_serve.render.dialects.fields import DEFAULT_RULES, Rules
from render_serve.render.dialects.writers.base import Reply, Writer
from render_serve.render.dialects.writers.chat import ChatWriter
from render_serve.render.dialects.writers.completions import CompletionWriter


class Dialect(NamedTuple):
    path: str
    read: Callable[[Json, Rules], Call]
    writer: Callable[[Reply], Writer]
    id_prefix: str


CHAT = Dialect("/v1/chat/completions", read_chat, ChatWriter, "chatcmpl-")
COMPLETIONS = Dialect("/v1/completions", read_completion, CompletionWriter, "cmpl-")
DIALECTS = {dialect.path: dialect for dialect in (CHAT, COMPLETIONS)}


def read_request(path: str, body: Json, rules: Rules = DEFAULT_RULES) -> Call:
    return DIALECTS[path].read(body, rules)
