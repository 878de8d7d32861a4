import json
from collections import Counter

import msgspec
import numpy as np
import pytest

from tests.support import ROOT
from torchprof import _core, load
from torchprof.data import table as tables
from torchprof.data.column_table import NarrowTable
from torchprof.data.columns import UNKNOWN, Column, Is, Layout
from torchprof.data.table import ANY_DEVICE, NODES, Kind

LAYOUT = Layout(
    "a batch",
    Column("index"),
    Column("tokens", Is.OPTIONAL),
    Column("kind", Is.OPTIONAL | Is.TEXT),
)


def as_json(lists):
    return {name: msgspec.Raw(msgspec.json.encode(cells)) for name, cells in lists.items()}


def stored(rows):
    columns = LAYOUT.stored(rows).items()
    return {name: json.loads(_core.format_integers(cells)) for name, cells in columns}


def tree(*rows):
    """Under a process. Each row is its parent, its kind and its other cells."""
    table = np.zeros(1 + len(rows), NODES.dtype)
    table["parent"][0] = -1
    for row, (parent, kind, cells) in zip(table[1:], rows, strict=True):
        for column, value in {"parent": parent, "kind": kind, **cells}.items():
            row[column] = value
    return tables.from_rows(table)


def test_a_column_that_a_file_lacks_is_unknown_and_a_strange_one_is_ignored():
    rows = LAYOUT.from_lists(as_json({"index": [4, 5], "added_later": [1, 2, 3]}))
    assert rows.tolist() == [(4, UNKNOWN, 0), (5, UNKNOWN, 0)]
    assert stored(rows) == {"index": [4, 5]}
    rows["tokens"][0] = 0
    assert stored(rows) == {"index": [4, 5], "tokens": [0, UNKNOWN]}


@pytest.mark.parametrize(
    ("lists", "name"), [({"tokens": [1]}, "index"), ({"index": [1, 2], "tokens": [1]}, "tokens")]
)
def test_a_column_must_be_whole(lists, name):
    with pytest.raises(ValueError, match=f"'{name}' is missing or too short"):
        LAYOUT.from_lists(as_json(lists))


@pytest.mark.parametrize("cells", [[], [7], [0, 0, 0], [3, 3, -4, 10**18, -(2**63), 2**63 - 1]])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_column_is_read_and_written_as_any_json_library_would(cells, indent):
    rows = LAYOUT.from_lists({"index": msgspec.Raw(json.dumps(cells, indent=indent))})
    assert rows["index"].tolist() == cells
    assert stored(rows)["index"] == cells


@pytest.mark.parametrize(
    "cells", [[1.5], [1e30], ["1"], [[1]], [None], [2**63], [-(2**63) - 1], [10**20 + 1], 5, {}]
)
def test_a_column_holds_only_integers_that_fit(cells):
    with pytest.raises(ValueError, match="'index' is no list of integers, or has one that is too"):
        LAYOUT.from_lists(as_json({"index": cells}))


def test_a_label_tells_rows_apart_and_holds_for_those_below():
    table = tree(
        (0, Kind.PHASE, {"step_kind": 7}),
        (1, Kind.OP, {"name": 1, "cpu_ns": 10}),
        (0, Kind.PHASE, {"step_kind": 8}),
        (3, Kind.OP, {"name": 1, "cpu_ns": 200}),
        (0, Kind.OP, {"name": 1, "cpu_ns": 3000}),
    )
    groups = tables.group(tables.merge([table, table]), ["step_kind"], ANY_DEVICE)
    found = zip(groups["keys"]["step_kind"], groups["self"]["cpu_ns"], strict=True)
    assert dict(found) == {7: 20, 8: 400, -1: 6000}


def test_a_derived_figure_goes_to_the_longest_kernel_and_an_unknown_one_spoils_its_sums():
    table = tree(
        (0, Kind.MODULE, {"name": 1}),
        (1, Kind.OP, {"name": 2}),
        (2, Kind.KERNEL, {"name": 3, "gpu_ns": 1}),
        (2, Kind.KERNEL, {"name": 4, "gpu_ns": 9}),
        (0, Kind.MODULE, {"name": 5}),
        (5, Kind.OP, {"name": 2}),
        (5, Kind.OP, {"name": 6}),
    )
    derived = {"ones": np.ones(8, np.int64), "least": np.array([0, 0, 50, 0, 0, 0, 7, UNKNOWN])}
    derived = {name: (cells, Is.WORK | Is.OPTIONAL) for name, cells in derived.items()}

    def by(key, figure):
        groups = tables.group(table, [key], ANY_DEVICE, **derived)
        return dict(zip(groups["keys"][key], groups["total"][figure], strict=True))

    assert by("module", "least") == {-1: 0, 1: 50, 5: UNKNOWN}
    assert by("kernel", "least") == {-1: UNKNOWN, 3: 0, 4: 50}
    assert sum(by("kernel", "ones").values()) == 8


def random_tree(seed, count):
    """Few names, so that paths repeat."""
    random = np.random.default_rng(seed)
    names, times = random.integers(1, 4, (2, count)).tolist()
    return tree(
        *(
            (random.integers(min(row + 1, 40)), Kind.MODULE, {"name": name, "cpu_ns": time})
            for row, (name, time) in enumerate(zip(names, times, strict=True))
        )
    )


def times_by_path(*trees):
    times = Counter()
    for table in trees:
        paths = []
        for row in table:
            paths.append((*paths[row["parent"]], row["name"]) if paths else ())
            times[paths[-1]] += row["cpu_ns"]
    return times


def test_merging_adds_up_the_rows_of_each_path_and_keeps_their_order():
    trees = [random_tree(seed, 3000) for seed in (1, 1, 2, 3, 4, 5, 6, 7)]
    merged = tables.merge(trees)
    assert list(times_by_path(merged).items()) == list(times_by_path(*trees).items())
    assert len(merged) == len(times_by_path(merged)) > 128  # so the table of hashes has grown


def test_a_column_of_one_value_takes_no_memory_and_still_adds_up():
    table = random_tree(1, 50).replaced(calls=2, counted_ns=UNKNOWN)
    merged = tables.merge([table, table])
    assert merged["calls"].sum() == 2 * 2 * 51 and set(merged["counted_ns"]) == {UNKNOWN}
    owning = {name for name, cells in merged.columns.items() if cells.strides != (0,)}
    assert owning == {"parent", "kind", "name", "calls", "cpu_ns"}


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("past", [0, 1])
def test_a_narrow_table_has_the_fewest_bytes_and_adds_up_without_overflow(bits, past):
    most, least = 2 ** (bits - 1) - 1 + past, -(2 ** (bits - 1)) - past
    table = NarrowTable.of(tree((0, Kind.OP, {"cpu_ns": most, "overlap_ns": least})))
    for name, cell in (("cpu_ns", most), ("overlap_ns", least)):
        assert table.columns[name].itemsize == bits // 8 * (1 + past)
        assert tables.merge([table, table])[name].tolist() == [0, 2 * cell]
        for same in (table, table.wide, table.copy(), table[:2], table[[name]]):
            assert (2 * same[name]).tolist() == [0, 2 * cell]
    assert table.filled(table["kind"] == Kind.OP, cpu_ns=2**40)["cpu_ns"].tolist() == [0, 2**40]


@pytest.mark.parametrize("name", ["resnet50-h100.tprof", "counters-h200.tprof"])
def test_a_profile_reads_the_same_with_narrow_tables(name, monkeypatch, tmp_path):
    wide = load(ROOT / "tests/data" / name)
    monkeypatch.setattr(tables, "NARROW_ROWS", 1)
    narrow = load(ROOT / "tests/data" / name)
    assert all(isinstance(part.table, NarrowTable) for part in narrow._snapshot.parts)
    narrow.save(tmp_path / name)
    assert narrow.to_dict() == wide.to_dict() == load(tmp_path / name).to_dict()
