import pickle
from pathlib import Path

import pytest
import torch

import torchprof
from tests.bench.support import csv_rows, entry, run_bench, write_config
from tests.support import assert_well_formed, read_trace, spans

pytestmark = pytest.mark.gpu


def test_a_cuda_grid_with_both_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = entry(
        (256, 512, 1024),
        (8192, 8192, 8192),
        device="cuda",
        high_precision_dtype="torch.bfloat16",
        enable_profiler=True,
        enable_memory_profiler=True,
    )
    assert run_bench(write_config(model)) == 0
    assert not torch.cuda.is_initialized()  # or the next case could not be forked
    rows = csv_rows()
    assert [(row["device"], row["m"]) for row in rows] == [("cuda", "256"), ("cuda", "8192")]
    for row in rows:
        m, k, n = (int(row[size]) for size in "mkn")
        summary = torchprof.load(row["profile_path"]).summary
        assert summary.flops == 5 * 2 * m * k * n
        assert int(row["peak_bytes"]) >= 2 * (m * k + k * n + m * n)
        trace = read_trace(row["trace_path"])
        assert_well_formed(trace)
        assert len(spans(trace, "kernel")) == summary.kernels >= 5
        with Path(row["memory_snapshot_path"]).open("rb") as file:
            events = pickle.load(file)["device_traces"][0]
        assert 2 * m * n in [event["size"] for event in events if event["action"] == "alloc"]
    # The large product keeps the GPU busy, so a timing of launches alone would be far shorter.
    assert 0.5 < float(rows[-1]["median_us"]) / (summary.gpu_time_us / 5) < 2
