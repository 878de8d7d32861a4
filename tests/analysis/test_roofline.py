"""Rates against a card's peaks, on a table made by hand."""

import numpy as np
import pytest

from torchprof import Profile
from torchprof.analysis.kernels import kernel_records
from torchprof.data.snapshot import Detail, Gpu, Part, Run, Snapshot
from torchprof.data.table import ROW, Kind

MS = 1_000_000


def snapshot(card="NVIDIA A100-SXM4-80GB", dtype="BFloat16", **run):
    """In 10 ms: 156 GFLOP in two kernels of 2 ms in all, and an add of 1 GB in 1 ms."""
    strings = ["", "aten::mm", "aten::add", "gemm", "reduce", "pointwise", dtype]
    nodes = [
        {"parent": -1, "kind": Kind.PROCESS},
        {"name": 1, "dtype": 6, "flops_low": 156 * 10**9, "moved_low": 10**6, "formula_calls": 1},
        {"parent": 1, "kind": Kind.KERNEL, "name": 3, "gpu_ns": 3 * MS // 2, "tag": 1},
        {"parent": 1, "kind": Kind.KERNEL, "name": 4, "gpu_ns": MS // 2, "tag": 1},
        {"name": 2, "dtype": 6, "moved_low": 10**9},
        {"parent": 4, "kind": Kind.KERNEL, "name": 5, "gpu_ns": MS, "tag": 1},
    ]
    table = np.zeros(len(nodes), ROW)
    for row, node in zip(table, nodes, strict=True):
        for column, value in ({"kind": Kind.OP, "calls": 1} | node).items():
            row[column] = value
    detail = Detail(ops=True, flops=True, gpu=True)
    run = Run(gpus=(Gpu(0, card, major=8),), detail=detail, **run)
    return Snapshot(run, strings, (Part(1, 10 * MS, table),))


def rows(of):
    return {row.op: row for row in Profile(of).rows("op")}


def test_shares_of_the_peaks():
    found = rows(snapshot())
    assert found["aten::mm"].flops_per_s == pytest.approx(78e12)
    assert found["aten::mm"].peak_flops_pct == pytest.approx(100 * 78 / 312)
    assert found["aten::add"].peak_bandwidth_pct == pytest.approx(100 * 1000 / 2039)
    assert found["aten::add"].peak_flops_pct is None
    assert Profile(snapshot()).summary.flops_utilization_pct == pytest.approx(100 * 15.6 / 312)
    assert "33% of it has no FLOP formula" in " ".join(str(Profile(snapshot())).split())
    assert [(r.name, r.roofline, r.flops) for r in kernel_records(snapshot())] == [
        ("gemm", "compute-bound", 156 * 10**9),
        ("pointwise", "memory-bound", None),
        ("reduce", "", None),
    ]


@pytest.mark.parametrize(("tf32", "peak"), [(True, 156), (False, 19.5)])
def test_float32_is_held_to_the_rate_that_torch_allows(tf32, peak):
    found = rows(snapshot(dtype="Float", tf32_matmul=tf32))
    assert found["aten::mm"].peak_flops_pct == pytest.approx(100 * 78 / peak)


@pytest.mark.parametrize(
    "unknown",
    [{"card": "NVIDIA A10G"}, {"card": "NVIDIA A100-SXM4-40GB MIG 1g.5gb"}, {"dtype": "Double"}],
)
def test_an_unknown_card_or_type_shows_a_rate_and_no_share(unknown):
    product = rows(snapshot(**unknown))["aten::mm"]
    assert (product.flops_per_s, product.peak_flops_pct) == (pytest.approx(78e12), None)
    assert Profile(snapshot(**unknown)).summary.flops_utilization_pct is None
    assert kernel_records(snapshot(**unknown))[0].roofline == ""
