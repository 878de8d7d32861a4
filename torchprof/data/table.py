"""The table of nodes: a tree, with a row for each. csrc/core/columns.h declares its columns."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.data.column_table import ColumnTable, NarrowTable
from torchprof.data.columns import (
    LIMIT,
    UNKNOWN,
    Column,
    Is,
    Layout,
    Lists,
    check_range,
    constant,
    distinct,
    from_cells,
    require,
)

Table: TypeAlias = ColumnTable[NDArray[Any]]
Groups: TypeAlias = ColumnTable[Any]
RawTable: TypeAlias = tuple[int, list[bytes]]  # its length, and each column for `from_cells`
Integers: TypeAlias = NDArray[np.int64]
Figure: TypeAlias = tuple[Integers, Is]  # a value for each row, and the flags of such a column
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Device: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=255)]


def integer_fields(names: Iterable[str]) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


class Kind(IntEnum):
    PROCESS = 0
    THREAD = 1
    PHASE = 2
    REGION = 3
    MODULE = 4
    OP = 5
    MARKER = 6
    KERNEL = 7
    COPY = 8
    MEMSET = 9
    MEMORY = 10
    LAUNCH = 11
    ALLOCATION = 12
    ARROW = 13
    SYNC = 14


GPU_KINDS = (Kind.KERNEL, Kind.COPY, Kind.MEMSET)
PHASES = ("other", "data", "forward", "backward", "recompute", "optimizer", "compile")
CPU = 0
ANY_DEVICE = -1
OTHER = "(other)"  # the name of whatever a cap left out
NARROW_ROWS = 1 << 15  # a file's table of this many is worth the time of narrowing
AHEAD_OF_TIME_MODEL = "AOTInductor#run"  # the range around a call of one


class _NodeLayout(Layout):
    def from_lists(self, lists: Lists) -> Table:
        """Rows that differ only in a column that it does not know become one."""
        columns = self._parsed(lists)
        table: Table = ColumnTable(len(columns["parent"]), columns)
        table = table if lists.keys() <= columns.keys() else merge([table])
        return NarrowTable.of(table) if len(table) >= NARROW_ROWS else table

    def renamed(self, rows: Table, new_ids: Integers) -> Table:
        used = (name for name in self.texts if new_ids[0] or distinct(rows[name]).any())
        return rows.replaced(**{name: new_ids[rows[name]] for name in used})

    def check(self, rows: Table, strings: int) -> None:
        require(len(rows), "a table of nodes is empty")
        _core.check_tree(_columns(rows))
        super().check(rows, strings)
        kinds, tags = rows["kind"], rows["tag"]
        held = rows["bytes_at_peak"][kinds != Kind.MEMORY]
        require(not held.any(), "a node that is no memory holds bytes")
        check_range("a node's device", tags[kinds >= Kind.KERNEL], range(256))
        check_range("a node's rank", tags[kinds == Kind.PROCESS], range(-1, LIMIT))


_NAMES = [name for name, _, _ in _core.COLUMNS]
SUM_COLUMNS = tuple(_NAMES[_NAMES.index("calls") :])
NODES = _NodeLayout(
    "a node",
    *(
        Column(name, Is(flags) | Is.SUMMED if name in SUM_COLUMNS else Is(flags), needs)
        for name, flags, needs in _core.COLUMNS
    ),
)
# What grouping sums: each with the column that it is read from, and its flags.
_FIGURES = {c.name: (c.name, c.flags) for c in NODES.columns if c.name in SUM_COLUMNS[1:]}
_FIGURES["formula_gpu_ns"] = "gpu_ns", Is.UNDER_FORMULA


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device - 1}"


def from_engine(raw: RawTable) -> Table:
    count, columns = raw
    return ColumnTable(
        count, {n: from_cells(count, c) for n, c in zip(_NAMES, columns, strict=True)}
    )


def from_rows(rows: NDArray[np.void]) -> Table:
    return ColumnTable(len(rows), {name: rows[name] for name in _NAMES})


def roots(ranks: Sequence[int]) -> Table:
    """A process's row for each, with no figures."""
    zeros: Table = from_rows(np.zeros(len(ranks), NODES.dtype))
    return zeros.replaced(parent=-1, tag=np.array(ranks, np.int64))


def whole(low: int, high: int) -> int:
    """FLOPs and bytes moved outgrow 64 bits, so each is kept as two sums. This joins them."""
    return (high << _core.LOW_BITS) + low


def whole_column(table: Table, name: str) -> NDArray[np.float64]:
    """Likewise for each row's "flops" or "moved", rounded to floats."""
    joined: NDArray[np.float64] = np.ldexp(table[f"{name}_high"].astype(float), _core.LOW_BITS)
    joined += table[f"{name}_low"]
    return joined


def only_peaks(table: Table) -> Table:
    """With no figure but the bytes at the peak."""
    return table.replaced(**{name: 0 for name in SUM_COLUMNS if name != "bytes_at_peak"})


def _columns(table: Table) -> tuple[Integers, ...]:
    return tuple(map(table.columns.__getitem__, _NAMES))


def merge(tables: Sequence[Table]) -> Table:
    """Adds tables that share their strings. Raises ValueError if one is no tree."""
    merged = _core.merge_tables(*map(_columns, tables))
    return from_engine(merged) if merged else tables[0]


def within(table: Table, owner: int) -> Table:
    """What ran inside the regions that have this owner, and the rows that lead there. Memory held
    at the peak counts wherever it was allocated."""
    parents = table["parent"]
    inside = (table["kind"] == Kind.REGION) & (table["tag"] == owner)
    below = np.flatnonzero(parents >= 0)
    while len(reached := below[inside[parents[below]] & ~inside[below]]):
        inside[reached] = True
    kept = inside | (parents < 0) | (table["bytes_at_peak"] != 0)
    while len(reached := parents[below[kept[below] & ~kept[parents[below]]]]):
        kept[reached] = True
    table = table.filled(~inside, **{name: 0 for name in SUM_COLUMNS if name != "bytes_at_peak"})
    places = np.where(parents < 0, -1, np.cumsum(kept)[parents] - 1)
    return table.replaced(parent=places)[np.flatnonzero(kept)]


def _with_whole_counters(table: Table) -> Table:
    """A kernel that only some of a run's recordings caught has the same rates in the others."""
    counted, gpu_ns = table["counted_ns"], table["gpu_ns"]
    if not (distinct(counted) > 0).any():
        return table
    partly = (counted > 0) & (counted < gpu_ns)
    factors = np.divide(gpu_ns, counted, out=np.zeros(len(table)), where=partly)
    whole = {"counted_ns": np.where(partly, gpu_ns, counted)}
    for name in _NAMES[_NAMES.index("sm_active_ns") : _NAMES.index("dram_kib") + 1]:
        scaled = factors * table[name]
        scaled[(scaled < 0) | (scaled >= LIMIT)] = UNKNOWN
        whole[name] = np.where(partly, scaled.astype(np.int64), table[name])
    return table.replaced(**whole)


def group(table: Table, keys: Iterable[str], memory_device: int, **derived: Figure) -> Groups:
    """Each group has its `keys`, `calls`, and its `self` and `total` figures. They come in the
    order of their first rows. `derived` are more figures."""
    table, keys = _with_whole_counters(table), sorted(set(keys), key=_core.KEYS.index)
    figures = {name: (table[column], flags) for name, (column, flags) in _FIGURES.items()}
    figures |= derived
    # A figure that is 0 in all rows, or unknown in all, is so in all groups.
    same = {
        name: int(cells[0])
        for name, (cells, flags) in figures.items()
        if len(distinct(cells)) == 1 and cells[0] in (0, UNKNOWN * (Is.OPTIONAL in flags))
    }
    summed = [name for name in figures if name not in same]
    mask = sum(1 << _core.KEYS.index(key) for key in keys)
    raw = _core.group_rows(_columns(table), mask, memory_device, tuple(figures[n] for n in summed))
    cells = np.frombuffer(raw, np.int64).reshape(len(keys) + 1 + 2 * len(summed), -1)
    count, columns = cells.shape[1], iter(cells)
    found: dict[str, Any] = {"keys": ColumnTable(count, {key: next(columns) for key in keys})}
    found["calls"] = next(columns)
    for which in ("self", "total"):
        sums = {n: constant(same[n], count) if n in same else next(columns) for n in figures}
        found[which] = ColumnTable(count, sums)
    return ColumnTable(count, found)
