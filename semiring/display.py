"""Tables, as text and as HTML for notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

# Text takes the page's own colour, and a translucent grey shows on light and dark themes alike.
_CELL = (
    "text-align:left;white-space:nowrap;padding:2px 12px 2px 0;"
    "color:inherit;background:none;border:none"
)
_STYLES = {
    "th": f"{_CELL};border-bottom:1px solid rgba(128,128,128,0.8)",
    "td": f"{_CELL};border-bottom:1px solid rgba(128,128,128,0.25);font-family:monospace",
}


def text_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The rows as lines, with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def html_table(summary_lines: Iterable[str], rows: Sequence[Sequence[str]]) -> str:
    """Lines of text, the first in bold, above a table whose first row is its header."""
    lines = [
        f'<div style="font-weight:{"normal" if i else "bold"}">{escape(line)}</div>'
        for i, line in enumerate(summary_lines)
    ]
    return (
        f'<div style="overflow-x:auto">{"".join(lines)}'
        f'<table style="border-collapse:collapse;margin:4px 0">'
        f"<thead>{_rows('th', rows[:1])}</thead><tbody>{_rows('td', rows[1:])}</tbody>"
        "</table></div>"
    )


def _rows(tag: str, rows: Sequence[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return f'<{tag} style="{_STYLES[tag]}">{escape(str(text))}</{tag}>'

    return "".join(f'<tr style="background:none">{"".join(map(cell, row))}</tr>' for row in rows)
