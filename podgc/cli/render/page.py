"""Writes paragraphs and tables that fit the terminal, with control characters escaped.

Names are never truncated or broken across lines, because users copy them.
"""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.style import Style

from podgc.cli.render.progress import create_console
from podgc.util.text import escape_control_characters, truncate

_MAX_PARAGRAPH_WIDTH = 120
_COLUMN_GAP = 2
_MIN_COLUMN_WIDTH = 8
# Only this column may be truncated: the start of a status identifies it, and it is not copied.
_TRUNCATED_COLUMN, _MIN_TRUNCATED_WIDTH = "STATUS", 16
_DIM = Style(dim=True)


class Page:
    def __init__(self) -> None:
        self._console = create_console()
        self.width = self._console.width
        self.is_unicode = self._console.encoding.startswith("utf")

    def write_heading(self, text: str, style: str = "") -> None:
        self._write([""])
        self.write_paragraph(text, style=f"bold {style}")

    def write_paragraph(self, text: str, prefix: str = "", style: str = "") -> None:
        """Start the first line with `prefix`, and indent the other lines to match."""
        self._write(self.wrap_text(text, prefix), style)

    def wrap_text(self, text: str, prefix: str = "") -> list[str]:
        return _wrap(escape_control_characters(text), prefix, min(self.width, _MAX_PARAGRAPH_WIDTH))

    def write_fields(self, title: str, rows: Iterable[tuple[str, str]]) -> None:
        self.write_heading(title)
        for label, text in rows:
            self.write_paragraph(text, f"  {label:16}")

    def write_verbatim(self, lines: Iterable[str]) -> None:
        self._write([f"  {escape_control_characters(line.expandtabs())}" for line in lines])

    def write_command(self, text: str) -> None:
        """Write a shell command without wrapping, so that it can be copied."""
        self._write([f"    {escape_control_characters(text)}"], "bold")

    def write_table(
        self,
        header: Sequence[str],
        rows: Sequence[Sequence[str | int]],
        *,
        fit: bool = True,
        details: Sequence[str] = (),
    ) -> None:
        """Write a table with integers right-aligned. If `fit` is false, no row is wrapped.

        `details` has one text per row, which is printed below the row unless it is empty.
        """
        numeric = [isinstance(cell, int) for cell in rows[0]]
        cells = [
            [f"{c:,}" if isinstance(c, int) else escape_control_characters(c) for c in row]
            for row in rows
        ]
        cells = [list(header), *cells] if header else cells
        row_lines = _lay_out_table(cells, numeric, self.width if fit else None)
        if header:
            self._write(row_lines.pop(0), "dim")
        dim = _DIM.render if self._console.color_system else str
        for lines, detail in zip(row_lines, details, strict=False):
            lines.extend(map(dim, self.wrap_text(detail, "      ")))
        self._write([line for lines in row_lines for line in lines])

    def _write(self, lines: list[str], style: str = "") -> None:
        # rich is used only for styles, because its tables and wrapping take 1 ms per row.
        text = "\n".join(lines)
        if style.strip():
            self._console.out(text, style=style.strip())
        else:
            print(text, file=self._console.file, flush=True)


def _wrap(text: str, prefix: str, width: int) -> list[str]:
    """Wrap `text` to `width`, with `prefix` on the first line and an equal indent on the others.

    A word that does not fit after the indent gets its own line, unbroken.
    """
    indent = " " * len(prefix)
    if text and len(prefix) + len(text) <= width:
        return [prefix + text]
    lines = []
    available = max(width - len(prefix), 1)
    for part in textwrap.wrap(text, available, break_on_hyphens=False, break_long_words=False):
        if len(part) <= available:
            lines.append(prefix + part)
        else:
            lines += [prefix.rstrip()] if prefix.strip() else []
            lines.append(part.rjust(width))
        prefix = indent
    return lines


def _lay_out_table(
    rows: list[list[str]], numeric: Sequence[bool], width: int | None
) -> list[list[str]]:
    """Return the output lines of each row. The header, if any, is the first row.

    If the table exceeds `width`, the STATUS column is truncated and the widest column is narrowed.
    After a cell that overflows its column, the row continues on the next line.
    """
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def get_overflow() -> int:
        return max(sum(widths) + _COLUMN_GAP * len(widths) - width, 0) if width else 0

    if get_overflow() and _TRUNCATED_COLUMN in rows[0]:
        column = rows[0].index(_TRUNCATED_COLUMN)
        widths[column] = min(
            widths[column], max(widths[column] - get_overflow(), _MIN_TRUNCATED_WIDTH)
        )
        for row in rows:
            row[column] = truncate(row[column], widths[column])
    if get_overflow():
        column = widths.index(max(widths))
        widths[column] = max(
            widths[column] - get_overflow(), min(widths[column], _MIN_COLUMN_WIDTH)
        )
    return [_format_row(row, widths, numeric, width) for row in rows]


def _format_row(
    row: list[str], widths: list[int], numeric: Sequence[bool], width: int | None
) -> list[str]:
    lines, start = [""], _COLUMN_GAP
    for cell, available, is_number in zip(row, widths, numeric, strict=True):
        if cell:
            if cell_len(lines[-1]) + _COLUMN_GAP > start:
                lines.append("")
            prefix = lines[-1] + " " * (start - cell_len(lines[-1]))
            text = cell.rjust(available) if is_number else cell
            lines[-1:] = (_wrap(text, prefix, width) if width else None) or [prefix + text]
        start += available + _COLUMN_GAP
    return lines
