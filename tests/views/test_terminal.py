import json
import re

import pytest
import torch
from torch.profiler import record_function

from examples.transformer import Transformer
from tests.support import ROOT, by
from torchprof import Profiler, load, profile_model
from torchprof.data import units


@pytest.fixture(scope="module")
def profile():
    model = Transformer(64, 32, 3)
    return profile_model(model, torch.randint(64, (2, 8)), 1, 4, backward=True).profile


def test_the_report_fits_80_columns_folds_blocks_and_has_no_gpu_columns(profile, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = str(profile)
    assert max(map(len, report.splitlines())) <= 80
    assert "blocks.* (x3)" in report
    assert "4 steps" in report
    assert "GPU" not in report


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/data").rglob("*.tprof")), ids=lambda p: p.stem
)
def test_a_saved_report_is_one_plain_screen(path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = str(load(path)).splitlines()
    has_every_section = path.parent.name == "0.2.0"  # a hang, requests, compiles and several kinds
    assert len(lines) <= (60 if has_every_section else 50)
    assert all(len(line) <= 80 and line.isascii() and line.isprintable() for line in lines)


def test_the_first_screen_names_the_idle_causes_and_the_fix():
    report = " ".join(str(load(ROOT / "tests/data/findings/host-sync.tprof")).split())
    assert re.search(r"The GPU idles [\d.]+ ms a step: synchronisation", report)
    assert re.search(r"should save 1 host-sync plants.py:\d+ [\d.]+ ms \d+%", report)
    assert "Keep values on the device" in report
    assert "(1 of warm-up left out)" in report


def test_to_dict_is_json_and_rows_name_their_keys(profile):
    document = json.loads(json.dumps(profile.to_dict(), allow_nan=False))
    assert sum(row["flops"] or 0 for row in document["rows"]) == document["summary"]["flops"]
    assert sum(row["calls"] for row in document["rows"]) == document["summary"]["op_calls"]
    with pytest.raises(ValueError, match="memory_kind"):
        profile.rows("layer")
    with pytest.raises(ValueError, match="backward"):
        profile.rows(phase="bwd")


def test_key_averages_count_each_microsecond_once():
    with Profiler() as profiler, record_function("block"):
        torch.ones(4, 4) @ torch.ones(4, 4)
    items = {item.key: item for item in profiler.key_averages()}
    assert sum(i.self_cpu_time_total for i in items.values()) == pytest.approx(
        items["block"].cpu_time_total
    )
    assert (
        items["aten::matmul"].cpu_time_total
        == by(profiler.profile, "op", figure="total_cpu_time_us")["aten::matmul"]
    )
    assert (items["aten::ones"].cpu_memory_usage, items["aten::ones"].self_cpu_memory_usage) == (
        128,
        0,
    )
    assert (items["aten::mm"].flops, items["aten::mm"].cuda_time_total) == (128, 0)
    assert profiler.table("cpu_time_total", 1).splitlines()[1].startswith("block")
    with pytest.raises(ValueError, match="self_cuda_time_total"):
        profiler.table("speed")


def test_numbers():
    assert [units.duration(v) for v in (0, 0.5, 12.34, 1500, 2e9, None)] == [
        "0",
        "0.500 us",
        "12.3 us",
        "1.50 ms",
        "2,000 s",
        "-",
    ]
    assert [units.size(v) for v in (512, 1536, -(3 << 20))] == ["512 B", "1.50 KiB", "-3.00 MiB"]


def test_an_empty_recording_says_so():
    with Profiler() as profiler:
        profiler.step()
    (note,) = profiler.profile.quality.notes
    assert note.startswith("nothing was recorded: no module, operator or region ran")
    assert "Note: nothing was recorded" in str(profiler.profile)
    with Profiler() as profiler:
        torch.ones(1)
    assert profiler.profile.quality.notes == []
