import json

import pytest

from tests.cli.support import cli, record, refusal, with_run
from tests.support import small_model


@pytest.fixture
def wider(tmp_path):
    record(small_model(128), with_stack=True).save(tmp_path / "wider.tprof")
    return tmp_path / "wider.tprof"


def test_the_gate(saved, wider, capsys):
    gate = "diff", saved, wider, "--fail-above"
    document = json.loads(cli(capsys, *gate, "flops=99", "--json", status=1).out)
    assert document["verdict"] == "regressed"
    (flops,) = [total for total in document["totals"] if total["metric"] == "flops"]
    assert (flops["old"], flops["new"], flops["limit_pct"]) == (49_152, 98_304, 99)
    printed = cli(capsys, *gate, "flops=100%", "--fail-above", "op_calls=0").out
    assert all(word in printed for word in ("49,152", "98,304", "Sequential.0", "Sequential.2"))
    cli(capsys, "diff", saved, wider, status=1)
    cli(capsys, "diff", wider, saved, "--fail-above", "flops=0")


def test_a_bare_number_limits_the_step_time(saved, capsys):
    document = json.loads(cli(capsys, "diff", saved, saved, "--fail-above", "7", "--json").out)
    assert {t["metric"]: t["limit_pct"] for t in document["totals"] if t["limit_pct"]} == {
        "step_time": 7
    }


def test_a_folder_of_runs(saved, tmp_path, capsys):
    for index in range(3):
        record().save(tmp_path / "runs" / f"{index}.tprof")
    record().export_chrome_trace(tmp_path / "runs" / "0.json")
    (tmp_path / "runs" / "log.txt").write_text("not a profile")
    (tmp_path / "runs" / "._0.tprof").write_text("from a Mac")
    output = cli(capsys, "diff", tmp_path / "runs", saved, "--json", "--fail-above", "flops=0")
    document = json.loads(output.out)
    assert (document["old_runs"], document["new_runs"]) == (3, 1)
    assert "recording stacks differs: False -> True" in output.err


def test_a_folder_of_ranks_is_one_run(tmp_path, capsys):
    for run in "ab":
        for rank in range(2):
            with_run(record(), rank=rank, world_size=2).save(tmp_path / run / f"{rank}.tprof")
    gate = "--json", "--fail-above", "flops=0"
    document = json.loads(cli(capsys, "diff", tmp_path, tmp_path / "a", *gate).out)
    assert (document["old_runs"], document["new_runs"]) == (2, 1)
    assert [t["new"] for t in document["totals"] if t["metric"] == "flops"] == [2 * 49_152]


def test_ranks_of_several_runs_in_one_folder(saved, tmp_path, capsys):
    for index in range(4):
        with_run(record(), rank=index % 2, world_size=2).save(tmp_path / "runs" / f"{index}.tprof")
    assert "give each run a folder" in refusal(capsys, "diff", tmp_path / "runs", saved)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        (["speed=1"], "the metrics are"),
        (["flops"], "[METRIC=]PCT"),
        (["nan"], "percentage"),
        (["flops=-1"], "percentage"),
        (["1", "step_time=2"], "once"),
        (["gpu_time=5"], "cannot compare gpu_time"),
    ],
)
def test_wrong_limits(saved, capsys, limits, cause):
    assert cause in refusal(capsys, "diff", saved, saved, *(f"--fail-above={x}" for x in limits))
