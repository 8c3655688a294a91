"""The internal form of a prompt. Every dialect translates to it, and only it is rendered.

Values may share lists and dicts with the caller's body, so nothing here may be mutated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

Json: TypeAlias = dict[str, Any]


class _Wording(NamedTuple):
    code: str
    message: str


class Notice(_Wording):
    """One entry of a reply's `warnings`: something that was changed or could not be shown.

    `param` is the path of the field that it is about. It unpacks as its code and its message.
    """

    param: str | None = None

    def __new__(cls, code: str, message: str, param: str | None = None) -> Self:
        notice = super().__new__(cls, code, message)
        notice.param = param
        return notice

    def to_json(self) -> Json:
        return {"code": self.code, "message": self.message, "param": self.param}


class Notices(dict[str, Notice]):
    """Collects a prompt's warnings. The first one for each code stays."""

    def add(self, code: str, message: str, param: str | None = "messages") -> None:
        if code not in self:
            self[code] = Notice(code, message, param)


class Media(NamedTuple):
    """Stands where an image, a sound, a video or a file was. Its data is never read."""

    kind: str
    param: str


# No tuple, so that what walks through a conversation's text does not take the data for text.
@dataclass(frozen=True, slots=True)
class InlineImage:
    """An image whose file is in the request. For a model that cannot see it, it is as `Media`."""

    kind: ClassVar[str] = "image"
    data: str = field(repr=False)  # A data URL or bare base64, as it was sent.
    param: str


Part: TypeAlias = str | Media | InlineImage


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: Any  # As sent: JSON text, possibly broken, or a value that is already parsed.


class Message(NamedTuple):
    role: str
    content: str | tuple[Part, ...] | None  # A tuple when it was sent as parts.
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    tool_call_id: str | None = None
    name: str | None = None
    extra: Mapping[str, Any] | None = None  # Other keys that were sent, such as `tools`.


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required", "named"] = "auto"
    name: str | None = None


class Truncation(NamedTuple):
    keep: int  # -1: as many tokens as the context allows.
    side: Literal["left", "right"] | None = None  # The side that is cut. None: the server's.


@dataclass(slots=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Json] = ()  # OpenAI chat form, with the caller's keys in the caller's order.
    tool_choice: ToolChoice = ToolChoice()
    documents: Sequence[Json] | None = None
    response_format: Json | None = None  # OpenAI chat form.
    add_generation_prompt: bool | None = None  # None: yes, unless continuing a message.
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    thinking: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    truncation: Truncation | None = None
    cache_salt: str | None = None
    image_settings: str | None = None  # A field that tells an engine how to treat the images.

    @property
    def opens_reply(self) -> bool:
        """Whether the prompt ends with the header of a new assistant turn."""
        return self.add_generation_prompt is not False and not self.continue_final_message


@dataclass(slots=True, kw_only=True)
class Completion:
    """A prompt that needs no template: text, or the caller's own token IDs."""

    prompt: str | Sequence[int]
    add_special_tokens: bool = True
    truncation: Truncation | None = None
    cache_salt: str | None = None


Prompt: TypeAlias = Conversation | Completion
