"""A table of integers that is kept by columns, and indexed like NumPy's structured rows.

A large model has a million nodes, and most of their columns hold one value. Such a column takes no
memory here, and tables that differ in a few columns share the others.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from torchprof.data.cached import cached_property
from torchprof.data.columns import Integers, Rows, constant

Cells = TypeVar("Cells")


class ColumnTable(Generic[Cells]):
    """A column is an array, or else another table. Only a `copy` may be written to."""

    def __init__(self, count: int, columns: Mapping[str, Any]) -> None:
        self._count, self.columns = count, columns

    def __len__(self) -> int:
        return self._count

    def _cells(self, name: str) -> Any:
        return self.columns[name]

    @overload
    def __getitem__(self, which: str) -> Cells: ...
    @overload
    def __getitem__(self, which: list[str]) -> Rows: ...
    @overload
    def __getitem__(self, which: slice | NDArray[Any]) -> Self: ...
    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, str):
            return self._cells(which)
        if isinstance(which, list):
            cells = np.column_stack([self._cells(name) for name in which])
            return cells.view([(name, np.int64) for name in which])[:, 0]
        rows = np.arange(self._count)[which]
        chosen = {
            name: constant(cells[0], len(rows))
            if len(cells) and getattr(cells, "strides", ()) == (0,)
            else cells[rows]
            for name, cells in self.columns.items()
        }
        return type(self)(len(rows), chosen)

    def __setitem__(self, name: str, cells: Any) -> None:
        self.columns[name][:] = cells

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Its rows, with Python's integers."""
        lists = (c if isinstance(c, ColumnTable) else c.tolist() for c in self.columns.values())
        rows = zip(*lists, strict=True) if self.columns else [()] * self._count
        return (dict(zip(self.columns, row, strict=True)) for row in rows)

    def __array__(self, dtype: object = None, copy: object = None) -> Rows:
        return self[list(self.columns)]

    def copy(self) -> "ColumnTable[Cells]":
        """All columns take memory in it, so `replaced` is better for a large table."""
        return type(self)(self._count, {name: c.copy() for name, c in self.columns.items()})

    def replaced(self, **columns: NDArray[Any] | int) -> Self:
        changed = {
            name: cells if isinstance(cells, np.ndarray) else constant(cells, self._count)
            for name, cells in columns.items()
        }
        return type(self)(self._count, {**self.columns, **changed})

    def filled(self, where: NDArray[np.bool_], **values: int) -> Self:
        """With these values in those rows."""
        if not len(rows := np.flatnonzero(where)):
            return self
        changed = {
            name: np.where(where, value, self._cells(name))
            for name, value in values.items()
            if (self.columns[name][rows] != value).any()
        }
        return self.replaced(**changed)


def _narrowed(cells: Integers) -> NDArray[Any]:
    if cells.strides == (0,):
        return cells
    return cells.astype(np.min_scalar_type(min(int(cells.min()), ~int(cells.max()), -1)))


class NarrowTable(ColumnTable[Integers]):
    """Keeps each column in the fewest bytes that hold it, for a table that is mostly added to
    others. NumPy would overflow in those, so indexing gives a copy in 64 bits."""

    @classmethod
    def of(cls, table: ColumnTable[Integers]) -> Self:
        return cls(len(table), {name: _narrowed(cells) for name, cells in table.columns.items()})

    def _cells(self, name: str) -> Any:
        return self.columns[name].astype(np.int64, copy=False)

    @cached_property
    def wide(self) -> ColumnTable[Integers]:
        return ColumnTable(len(self), {name: self[name] for name in self.columns})

    def copy(self) -> ColumnTable[Integers]:
        return ColumnTable(len(self), {n: c.astype(np.int64) for n, c in self.columns.items()})
