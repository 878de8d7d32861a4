"""Names, sentences and tables as plain text."""

import io
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Spells out whatever a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def short_kernel_name(name: str) -> str:
    """Without the return type and the namespaces, which leave no room for the rest."""
    return re.sub(r"^void |(\b\w+|\(anonymous namespace\))::", "", name)


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def width() -> int:
    return min(max(shutil.get_terminal_size().columns, 80), 120)


def wrapped(sentence: str, indent: str = "") -> str:
    """A figure stays on one line with its unit."""
    joined = re.sub(r"(?<=\d) (?=([mu]?s|([KMGTP]i)?B)\b)", "\0", printable(sentence))
    lines = textwrap.fill(joined, width(), subsequent_indent=indent, break_on_hyphens=False)
    return lines.replace("\0", " ")


def fitted(label: str, cells: int) -> str:
    """Cut or padded to take exactly that much of a line."""
    line = Text(printable(label))
    line.truncate(cells, overflow="ellipsis", pad=True)
    return line.plain.replace("\N{HORIZONTAL ELLIPSIS}", "~")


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
