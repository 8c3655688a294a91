"""Draws the comparison as an SVG bar chart, with one panel for each workload."""

from html import escape
from typing import Any

_COLOURS = {
    "render-serve": "#0b6bcb",
    "vLLM Rust": "#d9822b",
    "floor": "#9aa0a6",
}
_TITLES = {"next": "Next turn, 40k tokens", "cold": "Unseen, 40k tokens", "short": "Short chat"}
_LEFT, _PANEL, _BAR = 250, 250, 17


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def draw(suites: dict[str, Any]) -> str:
    """`suites` is the content of the results file. Bars in one panel share a linear scale."""
    rows = [row for suite in suites.values() for row in suite["rows"] if not row.get("round")]
    bold = 'font-weight="bold"'
    shapes = [_text(10, 22, "Median latency in ms", bold)]
    shapes += [_text(_LEFT + at * _PANEL, 22, t, bold) for at, t in enumerate(_TITLES.values())]
    y = 40
    for title, suite in suites.items():
        shapes.append(_text(10, y + 12, title, bold))
        medians = {
            (row["server"], row["workload"]): row["median_ms"]
            for row in suite["rows"]
            if row in rows
        }
        for server in (name for name in _COLOURS if (name, "next") in medians):
            shapes.append(_text(_LEFT - 8, y + 12, server, 'text-anchor="end"'))
            for at, workload in enumerate(_TITLES):
                longest = max(row["median_ms"] for row in rows if row["workload"] == workload)
                median, x = medians[server, workload], _LEFT + at * _PANEL
                width = median / longest * (_PANEL - 55)
                size = f'width="{width:.1f}" height="{_BAR - 3}"'
                shapes.append(f'<rect x="{x}" y="{y}" {size} fill="{_COLOURS[server]}"/>')
                shapes.append(_text(x + width + 5, y + 12, f"{median:.3g}"))
            y += _BAR
        y += 14
    size = f'width="{_LEFT + len(_TITLES) * _PANEL}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
