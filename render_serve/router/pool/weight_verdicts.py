"""Decides which of a model's workers are the odd ones, from what is known of their weights."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypeVar

W = TypeVar("W")
# split: there are several sets of weights, and none has the most workers.
Standing: TypeAlias = Literal["agrees", "differs", "split", "unknown"]


class Evidence(NamedTuple):
    engine: str  # The reports of different engines cannot be compared.
    report: str | None
    group: Hashable | None  # The same for workers whose spot checks agree.


class Verdict(NamedTuple):
    standing: Standing = "unknown"
    by: Literal["logprobs", "report"] | None = None

    @property
    def is_odd(self) -> bool:
        return self.standing in ("differs", "split")


def vote(values: Mapping[W, Hashable]) -> dict[W, Standing]:
    """Empty for a lone worker, which has nothing to agree with."""
    if len(values) < 2:
        return {}
    (usual, most), *second = Counter(values.values()).most_common(2)
    if second and second[0][1] == most:
        return dict.fromkeys(values, "split")
    return {worker: "agrees" if value == usual else "differs" for worker, value in values.items()}


def judge(evidence: Mapping[W, Evidence]) -> dict[W, Verdict]:
    """Logprobs outrank reports. A worker that neither can judge is left out."""
    checked = vote({w: known.group for w, known in evidence.items() if known.group is not None})
    verdicts = {worker: Verdict(standing, "logprobs") for worker, standing in checked.items()}
    by_engine: defaultdict[str, dict[W, str]] = defaultdict(dict)
    for worker, known in evidence.items():
        if known.report is not None:
            by_engine[known.engine][worker] = known.report
    for reports in by_engine.values():
        verdicts |= {w: Verdict(s, "report") for w, s in _by_report(reports, checked).items()}
    return verdicts


def _by_report(reports: Mapping[W, str], checked: Mapping[W, Standing]) -> dict[W, Standing]:
    """For one engine's workers that have no spot check. Those that have one are the measure."""
    seen: defaultdict[str, set[Standing]] = defaultdict(set)
    for worker in reports.keys() & checked.keys():
        seen[reports[worker]].add(checked[worker])
    if not seen:
        return vote(reports)
    found: dict[W, Standing] = {}
    for worker, report in reports.items():
        if worker in checked:
            continue
        if len(twins := seen.get(report, set())) == 1:
            (found[worker],) = twins
        elif not twins and list(seen.values()) == [{"agrees"}]:  # They all report one other path.
            found[worker] = "differs"
    return found
