"""Hardware counters are the whole card's, so nothing else may run on it."""

import functools
import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import counters as measuring
from benchmarks.counters import record
from benchmarks.faults import HARDWARE_WORKLOADS
from tests.gpu.test_findings import ids, keep
from torchprof import Profiler
from torchprof.analysis.findings import review

DRIVER_OPTIONS = Path("/proc/driver/nvidia/params")
ADMINS_ONLY = DRIVER_OPTIONS.exists() and "RmProfilingAdminOnly: 1" in DRIVER_OPTIONS.read_text()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(ADMINS_ONLY and os.geteuid() != 0, reason="only root may read counters"),
]
MIB = 1 << 20


def test_bytes_and_tensor_activity_match_arithmetic():
    for op, ratio in measuring.traffic_against_arithmetic().items():
        assert ratio == pytest.approx(1, abs=0.03), op
    measured, expected = measuring.tensor_activity_against_arithmetic(8192)
    assert measured == pytest.approx(expected, abs=5)


class Net(nn.Module):
    """A large product, and then 512 MiB in and out of an activation."""

    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4096, 8192, bias=False), nn.Tanh()

    def forward(self, batch):
        return self.act(self.fc(batch))


def net_and_batch():
    batch = torch.randn(32768, 4096, device="cuda", dtype=torch.bfloat16)
    return Net().to("cuda", torch.bfloat16), batch


def check_modules(profile, phase, runs, tensors):
    rows = {row.module: row for row in profile.rows("module", phase=phase)}
    assert rows["Net.fc"].tensor_active_pct > 75
    assert rows["Net.act"].tensor_active_pct < 8  # some plain instructions use that pipe
    moved, cache = tensors * 512 * MIB, torch.cuda.get_device_properties().L2_cache_size
    # What the product has left in the cache need not come from memory.
    assert 0.97 * (moved - cache) < rows["Net.act"].dram_bytes / runs < 1.05 * moved


def test_modules_have_their_figures_forward_and_backward_and_the_report_their_limits():
    net, batch = net_and_batch()
    gradient = torch.randn(32768, 8192, device="cuda", dtype=torch.bfloat16)
    profile = record(lambda: net(batch).backward(gradient), 0.3)
    check_modules(profile, "forward", profile.summary.steps, 2)
    check_modules(profile, "backward", profile.summary.steps, 3)
    limits = {one["op"]: one["limit"] for one in profile.to_dict()["report"]["kernels"][::-1]}
    assert (limits["aten::mm"], limits["aten::tanh"]) == ("tensor cores", "memory")
    assert not [note for note in profile.quality.notes if "counters" in note]


@torch.no_grad()
def test_graphs_are_captured_unharmed_and_their_replays_have_figures():
    net, batch = net_and_batch()
    expected = net(batch)
    with Profiler(counters=True) as profiler:
        for _ in range(5):  # windows open and close meanwhile
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                output = net(batch)
                time.sleep(0.02)
        for _ in range(200):
            graph.replay()
    assert torch.equal(output, expected)
    check_modules(profiler.profile, "forward", 200, 2)


def test_one_block_is_too_little_parallel_work():
    profile = record(lambda: torch.cuda._sleep(1_000_000), 0.1)
    (kernel,) = profile.to_dict()["report"]["kernels"]
    sms = torch.cuda.get_device_properties().multi_processor_count
    assert kernel["sm_active_pct"] == pytest.approx(100 / sms, rel=0.1)
    assert (list(kernel["grid"]), kernel["limit"]) == ([1, 1, 1], "too little parallel work")


def test_each_finding_fires_on_the_faulty_workload_and_is_silent_on_the_fixed():
    for name, workload in HARDWARE_WORKLOADS.items():
        faulty, fixed = workload.record(False), workload.record(True)
        keep(faulty, name)
        keep(fixed, f"{name}-fixed")
        assert name in ids(faulty)
        assert name in review(fixed._snapshot).passed


@pytest.mark.long
def test_modules_inside_a_compiled_model_have_their_figures():
    net, batch = net_and_batch()
    profile = record(torch.no_grad()(functools.partial(torch.compile(net), batch)), 0.3)
    check_modules(profile, "forward", profile.summary.steps, 2)
