"""Numbers, names and tables as plain text."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

UNKNOWN = "-"


def printable(text: str) -> str:
    """Spells out whatever a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | None) -> str:
    """With three significant digits, or all those before the point."""
    if value is None:
        return UNKNOWN
    if value == 0 or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.{1 if abs(value) >= 9.995 else 2 if abs(value) >= 0.9995 else 3}f}"


def count(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and value == round(value) else number(value)


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.{0 if value >= 9.95 or value == 0 else 1}f}%"


def _scaled(value: float, base: int, units: Sequence[str]) -> tuple[float, str]:
    for unit in units[:-1]:
        if abs(value) < base:
            return value, unit
        value /= base
    return value, units[-1]


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return UNKNOWN
    value, unit = _scaled(microseconds, 1000, ("us", "ms", "s"))
    return f"{number(value)} {unit}" if value else "0"


def size(bytes_: float | None) -> str:
    if bytes_ is None:
        return UNKNOWN
    value, unit = _scaled(bytes_, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))
    return f"{count(value) if unit == 'B' else number(value)} {unit}" if value else "0"


def metric(value: float | None, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    value, prefix = _scaled(value, 1000, ("", "k", "M", "G", "T", "P", "E"))
    return f"{number(value)} {prefix}{unit}".rstrip()


def columns(head: Sequence[str], body: Iterable[Sequence[str]], width: int) -> str:
    """The first column is names, which are cut to fit; the others are figures."""
    table = Table(box=None, pad_edge=False, expand=True, header_style=None)
    table.add_column(Text(head[0]), no_wrap=True, overflow="ellipsis", ratio=1)
    for title in head[1:]:
        table.add_column(Text(title), justify="right", no_wrap=True)
    for cells in body:
        table.add_row(*(Text(printable(cell)) for cell in cells))
    output = io.StringIO()
    Console(file=output, width=width, color_system=None, force_jupyter=False).print(table)
    lines = output.getvalue().replace("\N{HORIZONTAL ELLIPSIS}", "~").splitlines()
    return "\n".join(line.rstrip() for line in lines)
