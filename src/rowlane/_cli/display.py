"""Text for terminals. Names from users' files are shown as text, never as markup or escapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.filesize import decimal


def printable(value: object) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def say(text: object = "") -> None:
    print(printable(text))


def size(count: int) -> str:
    return decimal(count)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    """Aligns the first `text_columns` left and the others right, and cuts nothing."""
    lines = [list(map(printable, line)) for line in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for number, (cell, width) in enumerate(zip(line, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if number < text_columns else gap + cell)
        print("  ".join(cells).rstrip())
