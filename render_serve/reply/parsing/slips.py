"""What a model can get wrong in a reply, and the warning that each slip gives."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

from render_serve.protocol.conversation import Notice

Slip: TypeAlias = Literal[
    "tool_call_mended",
    "malformed_tool_call",
    "tool_call_ignored",
    "unknown_tool",
    "markup_dropped",
    "reasoning_not_closed",
]
_MESSAGES: Mapping[Slip, str] = {
    "tool_call_mended": "a call departed from the model's format, and was read as it was meant",
    "malformed_tool_call": "the model began a call that could not be read to its end",
    "tool_call_ignored": "a call that was drafted, quoted or echoed was not taken as one",
    "unknown_tool": "the model called a tool that the request does not have",
    "markup_dropped": "markers that were out of place, or words between them, were left out",
    "reasoning_not_closed": "the model ended its turn without closing its reasoning",
}
NOTICES: Mapping[Slip, Notice] = {slip: Notice(slip, _MESSAGES[slip]) for slip in get_args(Slip)}
