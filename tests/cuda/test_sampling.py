"""Sampling follows the GPU's memory only if the limit has room for what stays in the allocator."""

import re
import time
import warnings
from dataclasses import replace

import pytest

from tests.api.sampled import run_until
from tests.cuda.standin import MS, StandIn
from tests.support import isolated
from torchprof import Profile, Profiler
from torchprof.record import cuda
from torchprof.record.engine import ENGINE
from torchprof.record.sources.gpu import Gpu

STEP_S = 0.01


def sampled(library, blocks_a_step, gpu_bound=False, windows=3, **options):
    gpu, allocated = StandIn(library), [0]
    cuda.blocks_allocated = lambda: allocated[0]

    def follow(wanted):
        ENGINE.source(Gpu).has_allocator_tracker |= wanted

    def step():
        allocated[0] += blocks_a_step
        correlation, start = gpu.call(), gpu.now()
        time.sleep(STEP_S)
        if gpu.state.kinds_enabled:
            # A busy GPU has work for whatever else the host does, however long that takes.
            gpu.record(correlation, start, gpu.now() + 100 * MS if gpu_bound else start + 1000)

    ENGINE.source(Gpu)._follow_memory = follow
    warnings.simplefilter("ignore")
    with Profiler(max_overhead_pct=1, **options) as profiler:
        run_until(profiler, step, windows)
    profile = profiler.profile
    refusals = [note for note in profile.quality.notes if "memory is not recorded" in note]
    return profile, profile._snapshot.sampling.costs_ns["allocator"], refusals


@isolated
def test_few_allocations_are_followed_and_charged_from_the_first_window_on(library):
    profile, charged_ns, refusals = sampled(library, blocks_a_step=100)  # 0.3% of a step
    first_window = int(profile._snapshot.steps["index"][0]) - 1
    assert profile.summary.peak_bytes is not None
    assert charged_ns == 300 * 100 * (profile.summary.steps - first_window)
    assert not refusals


@isolated
def test_many_allocations_leave_the_allocator_alone(library):
    profile, charged_ns, (refusal,) = sampled(library, blocks_a_step=10_000)  # 30%
    assert profile.summary.peak_bytes is None
    assert profile.summary.kernels == profile.summary.recorded_steps > 0
    assert not ENGINE.source(Gpu).has_allocator_tracker
    assert charged_ns == 0
    assert "10,000 GPU allocations a step" in refusal


@isolated
def test_a_busy_gpu_hides_their_cost_once_a_window_has_shown_that(library):
    profile, _, refusals = sampled(library, blocks_a_step=1000, gpu_bound=True, windows=5)
    assert profile.summary.peak_bytes is not None
    assert profile.summary.kernels == profile.summary.recorded_steps > 0
    assert not refusals


@pytest.mark.parametrize("profile_memory", [True, False])
@isolated
def test_a_tracker_that_is_there_already_or_not_wanted_is_no_choice(library, profile_memory):
    ENGINE.source(Gpu).has_allocator_tracker = profile_memory
    profile, charged_ns, refusals = sampled(library, 10_000, profile_memory=profile_memory)
    assert (profile.summary.peak_bytes is not None) == profile_memory
    assert (charged_ns, refusals) == (0, [])


@pytest.mark.parametrize("blocks_a_step", [100, 100_000], ids=["followed", "not followed"])
@isolated
def test_the_headline_has_the_bytes_that_only_unrecorded_steps_reached(library, blocks_a_step):
    profile, _, _ = sampled(library, blocks_a_step)
    assert "GiB" not in str(profile).splitlines()[2].partition(" of ")[0]
    snapshot = profile._snapshot
    steps = snapshot.light.steps.copy()
    steps["allocated_bytes"][-1] = 3 << 30
    text = str(Profile(replace(snapshot, light=replace(snapshot.light, steps=steps))))
    assert re.search(r"Peak at least 3.00\b|\(over 3.00 GiB unrecorded\)", " ".join(text.split()))
