"""The APIs that generate from text. An entry here gives one its routes, and reaches the library."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from pydantic import BaseModel

from render_serve.dialects.chat.reader import read_chat
from render_serve.dialects.chat.schema import ChatRequest
from render_serve.dialects.chat.writer import ChatWriter
from render_serve.dialects.completions.reader import read_completion
from render_serve.dialects.completions.schema import CompletionRequest
from render_serve.dialects.completions.writer import CompletionWriter
from render_serve.dialects.fields import Rules, quoted
from render_serve.dialects.messages.reader import is_anthropic, read_anthropic
from render_serve.dialects.messages.schema import MessagesRequest
from render_serve.dialects.messages.writer import MessagesWriter, write_anthropic_error
from render_serve.dialects.responses.reader import read_responses
from render_serve.dialects.responses.schema import ResponsesRequest
from render_serve.dialects.responses.writer import ResponsesWriter
from render_serve.dialects.tokens.reader import read_tokenize, read_truncate
from render_serve.dialects.writing import Reply, Writer, write_error
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import RenderError, ServeError

Reader: TypeAlias = Callable[[Json, Rules], Call]


class Dialect(NamedTuple):
    name: str  # For `--api`.
    path: str  # Where it generates. It renders at `{path}/render`.
    id_prefix: str
    read: Reader
    writer: Callable[[Reply], Writer]
    schema: type[BaseModel]
    recognises: Callable[[Json], bool]  # For a file of requests, which have no path.
    history_key: str | None = None  # The array that grows from turn to turn.
    write_error: Callable[[ServeError], Json] = write_error
    streams_overflow: bool = False  # A stream reports it in its events, not by its status.


CHAT = Dialect(
    "chat",
    "/v1/chat/completions",
    "chatcmpl-",
    read_chat,
    ChatWriter,
    ChatRequest,
    lambda body: "messages" in body,
    "messages",
)
COMPLETIONS = Dialect(
    "completions",
    "/v1/completions",
    "cmpl-",
    read_completion,
    CompletionWriter,
    CompletionRequest,
    lambda body: "prompt" in body,
)
RESPONSES = Dialect(
    "responses",
    "/v1/responses",
    "resp_",
    read_responses,
    ResponsesWriter,
    ResponsesRequest,
    lambda body: "input" in body,
    "input",
    streams_overflow=True,  # Older releases of Codex know it only from `response.failed`.
)
MESSAGES = Dialect(
    "messages",
    "/v1/messages",
    "msg_",
    read_anthropic,
    MessagesWriter,
    MessagesRequest,
    is_anthropic,
    "messages",
    write_anthropic_error,
)
# A body with no path goes to the first that recognises it.
DIALECTS = {dialect.path: dialect for dialect in (MESSAGES, CHAT, RESPONSES, COMPLETIONS)}
TOKENIZE_PATH, FREE_CACHE_PATH = "/tokenize", "/_resource_governor/truncate"
READERS: dict[str, Reader] = {path: dialect.read for path, dialect in DIALECTS.items()}
READERS |= {TOKENIZE_PATH: read_tokenize, FREE_CACHE_PATH: read_truncate}
HISTORY_KEYS = {path: d.history_key for path, d in DIALECTS.items()} | {TOKENIZE_PATH: "messages"}


def find_dialect(path: str) -> Dialect:
    if path not in DIALECTS:
        raise RenderError(f"the path must be one of {', '.join(DIALECTS)}, not {quoted(str(path))}")
    return DIALECTS[path]


def guess_dialect(body: Json) -> Dialect | None:
    return next((dialect for dialect in DIALECTS.values() if dialect.recognises(body)), None)


def error_body(path: str, error: ServeError) -> Json:
    """In the shape of the API at `path`, or above it."""
    dialect = next((d for d in DIALECTS.values() if path.startswith(d.path)), CHAT)
    return dialect.write_error(error)
