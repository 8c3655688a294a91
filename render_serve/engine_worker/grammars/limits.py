"""What grammars may cost."""

from typing import NamedTuple


class Limits(NamedTuple):
    processes: int = 80
    total_bytes: int = 1 << 30  # How far all the processes together may grow.
    grammar_bytes: int = 192 << 20  # How far one may.
    # CPU time, so that a busy host fails no grammar. A replay of tokens counts as compiling.
    compile_seconds: float = 10.0
    mask_seconds: float = 2.0
    # An unused process waits this long for the next request with its grammar, which saves a fork.
    idle_seconds: float = 10.0


def limits_for(max_num_seqs: int, total_bytes: int | None = None) -> Limits:
    """Some processes are beyond those of running sequences, so new grammars can be compiled."""
    default = max(Limits().total_bytes, max_num_seqs * (32 << 20))  # Some 300 forced tools each.
    return Limits(max_num_seqs + 16, total_bytes or default)
