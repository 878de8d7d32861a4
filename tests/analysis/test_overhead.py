"""The estimate of a recording's cost, on a GPU that is more or less busy."""

from dataclasses import replace

import pytest

from tests.support import ROOT
from torchprof import load
from torchprof.analysis.overhead import host_cost_us, overhead_pct

PROFILE = load(ROOT / "tests/data/version-1/gpu.tprof")


def cost_us_when_busy(share):
    """What the estimate comes to if the same run had kept the GPU busy for that share."""
    snapshot = PROFILE._snapshot
    wall_ns, table = 10**12, snapshot.total.table.copy()
    table["busy_ns"] = 0
    table["busy_ns"][0] = share * wall_ns
    part = replace(snapshot.total, wall_ns=wall_ns, table=table)
    slowdown = overhead_pct(replace(snapshot, parts=(part,))) / 100
    return wall_ns / 1e3 * slowdown / (1 + slowdown)


def test_a_busy_gpu_hides_the_hosts_cost_but_not_that_of_its_records():
    summary, host_us = PROFILE.summary, host_cost_us(PROFILE._snapshot)
    records = summary.kernels + summary.copies + summary.memsets
    assert cost_us_when_busy(0.1) == cost_us_when_busy(0.5) == pytest.approx(host_us)
    assert cost_us_when_busy(0.7) == pytest.approx(host_us * (3 / 4) ** 2)
    assert cost_us_when_busy(0.99) == pytest.approx(records)  # a microsecond each
