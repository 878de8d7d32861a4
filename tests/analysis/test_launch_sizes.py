"""Kernels' launch sizes, and the finding about small grids, in traces that are made by hand."""

import pytest

from tests.data import traces
from torchprof import load

H100 = [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "numSms": 132}]
STEP_US = 1000


def profile_of(path, *kernels, dims=None):
    """Each kernel is a name, a start and a length in its step, and its other arguments."""
    events = []
    for step in range(8):
        t = step * STEP_US
        events += [
            traces.span("user_annotation", f"ProfilerStep#{step}", t, STEP_US),
            traces.op("aten::neg", t + 1, 20, dims=dims),
        ]
        for index, (name, start, length, args) in enumerate(kernels):
            args = args(step) if callable(args) else args
            events += traces.launched(name, t + 2 + 2 * index, t + 30 + start, length, **args)
    return load(traces.write(path / "trace.json", events, deviceProperties=H100))


def small_grid(profile):
    return next((one for one in profile.findings if one.id == "small-grid"), None)


def test_a_kernel_keeps_its_launch_sizes(tmp_path):
    sizes = {
        "grid": [2, 3, 4],
        "block": [32, 8, 1],
        "registers per thread": 40,
        "shared memory": 96,
    }
    (kernel,) = profile_of(tmp_path, ("k", 0, 5, sizes)).to_dict()["report"]["kernels"]
    assert (list(kernel["grid"]), list(kernel["block"])) == ([2, 3, 4], [32, 8, 1])
    assert (kernel["registers"], kernel["shared_bytes"], kernel["limit"]) == (40, 96, None)


@pytest.mark.parametrize("grid", ["wide", [], [-1, 1, 1], [[1]], [1e30, None, "x", 4], {"x": 1}])
def test_a_grid_that_is_no_grid_costs_nothing_else(grid, tmp_path):
    profile = profile_of(tmp_path, ("k", 0, 900, {"grid": grid}))
    assert profile.summary.gpu_time_us == 8 * 900
    assert not small_grid(profile)


def test_a_grid_that_keeps_growing_takes_few_rows(tmp_path):
    profile = profile_of(tmp_path, ("k", 0, 5, lambda step: {"grid": [step + 1, 1, 1]}))
    table = profile._snapshot.total.table
    assert len(set(table["launch_sizes"]) - {0}) == 4
    assert profile.rows(kernel="k")[0].calls == 8


def test_a_small_grid_may_save_the_share_of_the_idle_sms(tmp_path):
    finding = small_grid(profile_of(tmp_path, ("k<int>(float)", 0, 880, {"grid": [11, 3, 1]})))
    assert finding.saves_us == pytest.approx(880 * (1 - 33 / 132))
    assert "is k, with 33 blocks" in finding.message


@pytest.mark.parametrize(
    "kernels",
    [
        [("k", 0, 900, {"grid": [66, 1, 1]})],
        [("ncclDevKernel_AllReduce", 0, 900, {"grid": [16, 1, 1]})],
        [("k", 100 * i, 9, {"grid": [1, 1, 1]}) for i in range(9)],
        [("wide", 0, 900, {"grid": [999, 1, 1]}), ("k", 1, 890, {"grid": [1, 1, 1], "stream": 9})],
    ],
    ids=["half the SMs", "a collective", "short kernels", "beside a wide one"],
)
def test_grids_that_are_no_fault(kernels, tmp_path):
    assert not small_grid(profile_of(tmp_path, *kernels))


def test_a_few_blocks_that_keep_the_memory_busy_are_no_fault(tmp_path):
    kernel = ("k", 0, 900, {"grid": [32, 1, 1]})
    assert small_grid(profile_of(tmp_path, kernel, dims=[[1 << 20]]))
    # 2 GiB in 900 us is 71% of the card's 3,350 GB/s.
    assert not small_grid(profile_of(tmp_path, kernel, dims=[[1 << 28]]))


def test_a_batch_norms_block_for_each_channel_is_no_small_grid(tmp_path):
    kernel = ("void cudnn::bn_bw_1C11_kernel_new<float>(float)", 0, 880, {"grid": [33, 1, 1]})
    assert not small_grid(profile_of(tmp_path, kernel))
