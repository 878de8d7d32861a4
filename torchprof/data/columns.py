"""Tables of integers whose columns are declared. Storing and checking one follow from that."""

import functools
import sys
from collections.abc import Callable, Iterable
from enum import IntFlag
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchprof import _core

Rows: TypeAlias = NDArray[np.void]
Integers: TypeAlias = NDArray[np.int64]
Lists: TypeAlias = dict[str, msgspec.Raw]  # a table in a file: the JSON of each column

UNKNOWN = -1  # in an optional figure
LIMIT = 1 << 62  # 146 years, in nanoseconds
UNSIGNED, SIGNED = range(LIMIT), range(-LIMIT, LIMIT)


class Is(IntFlag):
    """As in csrc/core/columns.h, which explains them."""

    PLAIN = 0
    TEXT = 1
    OPTIONAL = 2
    SIGNED = 4
    WORK = 8
    MEMORY = 16
    WRAPPING = 32
    SUMMED = 64  # it makes sense to add it up, over rows and over ranks
    UNDER_FORMULA = 128


class Column(NamedTuple):
    name: str
    flags: Is = Is.PLAIN
    needs: str = ""  # the field of Detail without which it is not recorded

    @property
    def blank(self) -> int:
        """What it holds where it was not recorded."""
        return UNKNOWN if Is.OPTIONAL in self.flags and Is.TEXT not in self.flags else 0


def known(figure: int) -> int | None:
    return None if figure == UNKNOWN else figure


def from_cells(count: int, cells: bytes) -> Integers:
    """A column, from the bytes of all its cells or of the one value that they have."""
    return np.ndarray(count, np.int64, cells, strides=(8 * (len(cells) > 8),))


@functools.lru_cache(256)
def constant(value: int, count: int) -> Integers:
    """A column that takes no memory, and cannot be written to."""
    return from_cells(count, int(value).to_bytes(8, sys.byteorder, signed=True))


def distinct(cells: NDArray[Any]) -> NDArray[Any]:
    """Its cells, but only one of a constant column."""
    return cells[:1] if cells.strides == (0,) else cells


def stacked(*tables: Rows) -> Rows:
    """A copy of them all. NumPy copies structured rows field by field, which is far slower."""
    cells = [np.ascontiguousarray(table).view(np.int64) for table in tables]
    return np.concatenate(cells).view(tables[0].dtype)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def check_range(what: str, values: NDArray[Any], allowed: range = UNSIGNED) -> int:
    """Returns the largest magnitude."""
    values = distinct(values)
    extremes = (values.min(), values.max()) if values.size > 1 else values.flat
    for extreme in (numbers := [*map(int, extremes)]):
        if extreme not in allowed:
            raise ValueError(f"{what} is {extreme:,}, which is out of range")
    return max(map(abs, numbers), default=0)


def check_sums(row: str, rows: Rows, names: Iterable[str], allowed: range = UNSIGNED) -> None:
    for name in names:
        cells = rows[name]
        if check_range(f"{row}'s {name}", cells, allowed) * cells.size >= LIMIT:
            total = np.abs(cells).sum(dtype=float)
            require(
                total < LIMIT, f"the sum of each {row.removeprefix('a ')}'s {name} is too large"
            )


def check_intervals(row: str, rows: Rows) -> None:
    for name in ("start", "end"):
        check_range(f"{row}'s {name}", rows[name])
    require((rows["start"] <= rows["end"]).all(), f"{row} ends before it starts")


def check_strings(ids: NDArray[Any], strings: int) -> None:
    ids = distinct(ids)
    held = not len(ids) or 0 <= ids.min() <= ids.max() < strings
    require(held, "it refers to a string that it does not hold")


class Layout:
    """The columns of one kind of table. `row` names one of its rows, for errors."""

    def __init__(self, row: str, *columns: Column) -> None:
        self.row, self.columns = row, columns
        self.names = tuple(column.name for column in columns)
        self.texts = tuple(column.name for column in columns if Is.TEXT in column.flags)
        self.blanks = {column.name: column.blank for column in columns}
        self._optional = {column.name for column in columns if Is.OPTIONAL in column.flags}
        self._checks = [*filter(None, map(self._check_of, columns))]
        self.dtype = np.dtype([(name, np.int64) for name in self.names])

    def blank(self, count: int = 0) -> Rows:
        return np.tile([*self.blanks.values()], count).view(self.dtype)

    def renamed(self, rows: Any, new_ids: Integers) -> Any:
        """For another list of strings, in which `new_ids` has the place of each of today's."""
        rows = stacked(rows) if self.texts else rows
        for name in self.texts:
            rows[name] = new_ids[rows[name]]
        return rows

    def stored(self, rows: Any) -> dict[str, Integers]:
        """Its columns, but for the optional ones that hold nothing."""
        return {
            name: rows[name]
            for name, blank in self.blanks.items()
            if name not in self._optional or (distinct(rows[name]) != blank).any()
        }

    def _parsed(self, lists: Lists) -> dict[str, Integers]:
        """Ignores the columns that it does not know."""
        found = {}
        for name in filter(lists.__contains__, self.names):
            if not (parsed := _core.parse_integers(lists[name])):
                raise ValueError(
                    f"its column {name!r} is no list of integers, or has one that is too large"
                )
            found[name] = from_cells(*parsed)
        count = max(map(len, found.values()), default=0)
        for name, blank in self.blanks.items():
            absent = constant(blank, count * (name in self._optional))
            if len(found.setdefault(name, absent)) != count:
                raise ValueError(f"its column {name!r} is missing or too short")
        return {name: found[name] for name in self.names}

    def from_lists(self, lists: Lists) -> Any:
        return np.column_stack([*self._parsed(lists).values()]).view(self.dtype)[:, 0]

    def _check_of(self, column: Column) -> Callable[[Any, int], object] | None:
        name, what = column.name, f"{self.row}'s {column.name}"
        allowed = SIGNED if Is.SIGNED in column.flags else range(column.blank, LIMIT)
        if Is.TEXT in column.flags:
            return lambda rows, strings: check_strings(rows[name], strings)
        if Is.SUMMED not in column.flags:
            return lambda rows, _: check_range(what, rows[name], allowed)
        if Is.WRAPPING not in column.flags:
            return lambda rows, _: check_sums(self.row, rows, [name], allowed)
        return None

    def check(self, rows: Any, strings: int) -> None:
        """Raises ValueError with the cause."""
        for check in self._checks:
            check(rows, strings)
        if {"start", "end"} <= set(self.names):
            check_intervals(self.row, rows)
            total = (rows["end"] - rows["start"]).sum(dtype=float)
            require(total < LIMIT, f"its {self.row.removeprefix('a ')}s are too long")
