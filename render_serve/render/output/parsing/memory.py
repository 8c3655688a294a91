"""All that a parser remembers between pieces of text, and so all that is saved."""

from dataclasses import dataclass, field
from typing import Literal

from render_serve.render.output.parsing.prose import Prose

MAX_HELD = 32768  # Characters that may pass before a call shows both a name and arguments.


@dataclass(slots=True)
class Memory:
    """Each field has a bounded size."""

    state: str
    home: Literal["content", "reasoning"] = "content"  # Where text that is no call belongs.
    tail: str = ""  # May be the start of a marker.
    held: str = ""  # Read, but not yet known to be a call.
    content: Prose = field(default_factory=Prose)
    reasoning: Prose = field(default_factory=Prose)
    calls: int = 0
    after_call: bool = False
    name: str = ""
    id: str = ""
    announced: bool = False  # Whether the current call's `CallStart` has gone out.
    has_arguments: bool = False
    early: str = ""  # Arguments that came before the name.
    depth: int = 0
    comma: bool = False  # Whether the next item needs one before it.
    word: str = ""  # The name, ID, key or value being read.
    types: list[str] = field(default_factory=list)
    value: Literal["none", "string", "undecided", "verbatim"] = "none"
