"""One sequence, from admission to its last token."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from torch import Tensor

from render_serve.engine_worker.core.block_pool import BlockTable
from render_serve.engine_worker.sampling.grammar import Grammar
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.protocol.engine import PositionLogprobs, TokenRequest
from render_serve.protocol.images import ImageSpan

# The hash of the cache salt, so that no speed tells one tenant what another sent, and the digest.
Picture: TypeAlias = tuple[int, str]
TileKey: TypeAlias = tuple[Picture, int]


class Tile(NamedTuple):
    """The tokens `[start:end]` take the embeddings of one tile of an image."""

    start: int
    end: int
    key: TileKey
    image: ImageSpan

    @property
    def picture(self) -> Picture:
        return self.key[0]


@dataclass(slots=True, eq=False)
class Job:
    """Jobs are told apart by identity, since callers choose request IDs and may repeat them."""

    request: TokenRequest
    table: BlockTable
    sampling: SamplingState
    prompt_len: int
    max_len: int  # Prompt and output together.
    prompt_hash: int = 0  # Equal for the `n` sequences of a request, however they arrive.
    adapter: int = -1  # Its index among the model's.
    # Priority, then whether its grammar has proved costly, then arrival.
    rank: tuple[int, bool, int] = (0, False, 0)
    computed: int = 0  # Tokens whose keys and values are in the table's blocks.
    # While its next token is being drawn, its row in the draws. The last token is a placeholder.
    row: int | None = None
    cached_tokens: int | None = None  # Set when it first runs.
    # One item for each prompt token so far, if they were asked for. The first token has none.
    prompt_logprobs: list[PositionLogprobs | None] = field(default_factory=list)
    # The model's output for its last token, kept while the grammar's mask is late.
    hidden: Tensor | None = None
    stalled_seconds: float = 0.0  # How much longer it has waited for masks than it has run.
    grace_from: int = 0  # No step waits for its mask until it has this many tokens.
    skipped: int = 0  # Steps in a row that had no time for its next token.
    tiles: Sequence[Tile] = ()
    images_end: int = 0  # The end of the last tile.
    encoded_tiles: int = 0  # Those that the tower ran for on its account.

    def tiles_after(self, position: int) -> Sequence[Tile]:
        """Those that have a token at `position` or later."""
        if position >= self.images_end:
            return ()
        return self.tiles[bisect_right(self.tiles, position, key=attrgetter("end")) :]

    @property
    def active_grammar(self) -> Grammar | None:
        grammar = self.sampling.grammar
        return grammar if grammar and grammar.active else None

    @property
    def mask_pending(self) -> bool:
        return (grammar := self.active_grammar) is not None and not grammar.ask().done()

    @property
    def scoring_prompt(self) -> bool:
        return 0 < len(self.prompt_logprobs) < self.prompt_len

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache. The rest must yield logits."""
        return len(self.prompt_logprobs if self.scoring_prompt else self.table.tokens) - 1


class Chunk(NamedTuple):
    """The tokens of one job that run in one step."""

    job: Job
    start: int
    end: int  # Equal to `start` if only a mask was missing.
