"""Writes the results into the performance page, so that its figures are never copied by hand."""

import re
from pathlib import Path
from typing import Any

from benchmarks.render_bench import plot

PAGE = Path("docs/performance.md")
_PLOT = Path("docs/images/performance.svg")
_WORKLOADS = {
    "next": "next turn",
    "agent": "agent, Chat",
    "messages": "agent, Messages",
    "responses": "agent, Responses",
    "opening": "opening",
    "cold": "unseen",
    "short": "short chat",
}
_HEADING = (
    *("workload", "tokens", "median ms", "p99 ms", "req/s", "Rust: median", "p99", "req/s"),
    *("floor ms", "over Rust", "over Python"),
)


def replace_section(name: str, text: str) -> None:
    marks = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    PAGE.write_text(marks.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _table(title: str, suite: dict[str, Any]) -> str:
    lines = [f"**{title}** ({suite['hardware']})", "", _line(*_HEADING)]
    lines.append(_line(*["---"] * len(_HEADING)))
    rows = {(row["workload"], row["round"], row["server"]): row for row in suite["rows"]}

    def figures(row: dict[str, Any] | None) -> tuple[str, ...]:
        if row is None:
            return "", "", ""
        return f"{row['median_ms']:.2f}", f"{row['p99_ms']:.1f}", f"{row['requests_per_s']:.0f}"

    def speed(workload: str, number: int, peer: str) -> str:
        if (row := rows.get((workload, number, peer))) is None:
            return ""
        ratio = row["median_ms"] / rows[workload, number, "render-serve"]["median_ms"]
        return f"**{ratio:.{2 if ratio < 1 else 1}f}x**" if ratio < 10 else f"{ratio:.0f}x"

    for workload, label in _WORKLOADS.items():
        ours, rust = rows[workload, 0, "render-serve"], rows.get((workload, 0, "vLLM Rust"))
        differs = rust is not None and rust["same_ids"] < rust["requests"]
        cells = (
            label + " †" * differs,
            f"{ours['tokens']:,}",
            *figures(ours),
            *figures(rust),
            figures(rows[workload, 0, "floor"])[0],
            speed(workload, 0, "vLLM Rust"),
            speed(workload, 1, "vLLM Python"),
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
