import csv
import os
import sys

import pyarrow.parquet
import pytest
import torch

import torchprof
from tests.cli.support import FLOPS, cli, record, refusal
from tests.support import read_trace, spans


def read_csv(path, **dialect):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **dialect))


def test_chosen_steps_as_a_chrome_trace(saved, tmp_path, capsys):
    cli(capsys, "export", saved, "--format", "chrome", "--steps", "1:3", "-o", tmp_path / "t.json")
    names = [event["name"] for event in spans(read_trace(tmp_path / "t.json"), "cpu_op")]
    assert names.count("aten::addmm") == 2 * 2


def test_stacks(saved, tmp_path, capsys):
    assert "CPU" in cli(capsys, "export", saved, "--format", "stacks", "-o", tmp_path / "s").err
    assert ";aten::linear;aten::addmm " in (tmp_path / "s").read_text()


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_tables_count_everything_once(saved, tmp_path, capsys, form):
    path = tmp_path / "new" / "table"
    cli(capsys, "export", saved, "--format", form, "-o", path)
    rows = read_csv(path) if form == "csv" else pyarrow.parquet.read_table(path).to_pylist()
    assert sum(int(row["flops"] or 0) for row in rows) == 5 * FLOPS
    assert sum(int(row["calls"]) for row in rows if row["op"] == "aten::addmm") == 5 * 2
    assert sum(int(row["bytes_allocated"]) for row in rows) == 5 * 4 * 8 * (64 + 64 + 16)
    assert {int(row["recorded_steps"]) for row in rows} == {5}


def test_a_table_can_go_to_a_pipe(saved, capsys):
    reader, writer = os.pipe()
    with os.fdopen(reader) as received, os.fdopen(writer, "w"):
        cli(capsys, "export", saved, "--format", "csv", "-o", f"/dev/fd/{writer}")
        assert received.readline().startswith("region,module,op,")


def test_csv_cells_are_never_formulas(tmp_path, capsys):
    names = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "\r=1", "a\n=1", "a;=1", 'a;"=1', "a,=1"]
    with torchprof.Profiler() as profiler:
        for name in [*names, "größe-1"]:
            with torch.profiler.record_function(name):
                torch.ones(1)
    profiler.profile.save(tmp_path / "p.tprof")
    cli(capsys, "export", tmp_path / "p.tprof", "--format", "csv", "-o", tmp_path / "p.csv")
    regions = {row["region"] for row in read_csv(tmp_path / "p.csv")} - {""}
    assert len(regions) == len(names) + 1
    assert {"'=1+1", "a,=1", "größe-1"} <= regions
    for delimiter in ",;":
        with (tmp_path / "p.csv").open(newline="", encoding="utf-8") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_wrong_use(saved, tmp_path, capsys, monkeypatch):
    bare, output = tmp_path / "bare.tprof", tmp_path / "out"
    record(timeline="off").save(bare)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for path, arguments, cause in [
        (bare, ["chrome"], "no timeline"),
        (bare, ["stacks"], "no stacks"),
        (saved, ["chrome", "--steps", "7:"], "steps 0 to 4"),
        (saved, ["chrome", "--steps", "x"], "A:B"),
        (saved, ["csv", "--steps", "1:2"], "needs --format chrome"),
        (saved, ["parquet"], "pip install pyarrow"),
        (saved, ["csv", "-o", saved], "the profile itself"),
        (saved, ["csv", "-o", tmp_path], "Is a directory"),
    ]:
        assert cause in refusal(capsys, "export", path, "-o", output, "--format", *arguments)
    assert not output.exists()
