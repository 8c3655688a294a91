"""Writes the results into the performance page, so that its figures are never copied by hand."""

import re
from pathlib import Path
from typing import Any

from benchmarks.render_bench import plot

PAGE = Path("docs/performance.md")
_PLOT = Path("docs/images/performance.svg")
_WORKLOADS = {"next": "next turn", "cold": "unseen", "short": "short chat"}


def replace_section(name: str, text: str) -> None:
    marks = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    PAGE.write_text(marks.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _table(title: str, suite: dict[str, Any]) -> str:
    heading = ("workload", "server", "median ms", "p99 ms", "req/s", "our speed", "same IDs")
    lines = [f"**{title}** ({suite['hardware']})", "", _line(*heading), _line(*["---"] * 7)]
    for workload, label in _WORKLOADS.items():
        ours, *others = (row for row in suite["rows"] if row["workload"] == workload)
        for row in (ours, *others):
            is_peer = row is not ours and row["server"] != "floor"
            cells = (
                f"{label}, {ours['tokens']:,} tokens" if row is ours else "",
                row["server"],
                f"{row['median_ms']:.2f}",
                f"{row['p99_ms']:.1f}",
                f"{row['requests_per_s']:.0f}",
                f"**{row['median_ms'] / ours['median_ms']:.1f}x**" if is_peer else "",
                f"{row['same_ids']}/{row['requests']}" if is_peer else "",
            )
            lines.append(_line(*cells))
    starts = (
        f"{name} {ready['seconds']:.1f} s and {ready['mib']:.0f} MiB"
        for name, ready in suite["ready"].items()
        if name != "floor"
    )
    return "\n".join([*lines, "", f"Ready in: {', '.join(starts)}."])


def publish(suites: dict[str, Any]) -> None:
    replace_section("peers", "\n\n".join(_table(*suite) for suite in suites.items()))
    _PLOT.write_text(plot.draw(suites))
