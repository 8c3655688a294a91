"""What our worker tells a router: `/server_info`, `/load` and its KV cache."""

from typing import Literal, NotRequired, TypeAlias, TypedDict

LOAD_PATH = "/load"
SNAPSHOT_PATH = "/kv_cache/snapshot"
# Takes {"token_ids_b64": little-endian uint32, "keep": int, "cache_salt": str | null},
# for a prompt with images, "images": [[start, end, digest], ...], and for an adapter's, "adapter".
TRUNCATE_PATH = "/kv_cache/truncate"
END_OF_REPLAY = b"\xff" * 8  # In place of a sequence number, as in vLLM.

Capability: TypeAlias = Literal[
    "logprobs",
    "prompt_logprobs",
    "processed_logprobs",
    "structured_outputs",
    "grammar",
    "delayed_grammar",
    "logit_bias",
    "min_tokens",
    "resume",
    "images",
]


class KvEventsInfo(TypedDict):
    """ZMQ endpoints as bound. For a wildcard host, use the host of the worker's URL."""

    endpoint: str
    replay_endpoint: str
    topic: str


class EngineInfo(TypedDict):
    """`engine` in a worker's `/server_info`."""

    boot_id: str
    accepted_digests: list[str]
    accepts_text: bool
    escapes_control_tokens: bool
    capabilities: list[Capability]
    max_model_len: int
    vocab_size: int
    block_size: int
    num_blocks: int
    max_num_seqs: int
    kernels: str
    weights: str  # Equal on workers with the same checkpoint and dtype.
    adapters: NotRequired[dict[str, str]]  # By name, an identity of each one's files.
    kv_events: KvEventsInfo | None


class Load(TypedDict):
    boot_id: str
    running: int
    waiting: int
    waiting_tokens: int  # Prompt tokens not yet computed, over all admitted requests.
    kv_usage: float  # The share of blocks that running requests hold.
    next_event_seq: int  # Shows a router that it missed the last batch.


class Snapshot(TypedDict):
    """The body of `SNAPSHOT_PATH`, in msgpack.

    Live event batches are vLLM's `[timestamp, events, rank]` with the boot ID as a fourth item.
    """

    boot_id: str
    next_event_seq: int
    events: list[dict[str, object]]  # `BlockStored` maps for the whole cache, parents first.
