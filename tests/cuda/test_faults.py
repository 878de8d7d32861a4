"""Whatever CUPTI and the driver do, the program goes on, and a profile is right or says why not."""

import random
import re
import time
import warnings

import pytest
import torch

from tests.cuda.standin import MS, Calling, StandIn, both_ways, kernel_calls
from tests.support import (
    ROOT,
    assert_rows_add_up,
    assert_well_formed,
    by,
    isolated,
    read_trace,
    spans,
    threads_and_files,
)
from torchprof import Profiler

FUNCTIONS = re.findall(r"X\((cu\w+)\)", (ROOT / "csrc/cuda/libraries.h").read_text())
NEEDED_TO_ATTACH = {
    "cuptiActivityEnable",
    "cuptiActivityRegisterCallbacks",
    "cuptiEnableCallback",
    "cuptiGetCallbackName",
    "cuptiGetTimestamp",
    "cuptiSubscribe",
}
FOREVER = 1 << 62
STAYS = "CUPTI stays loaded"


def warnings_of(profile):
    return [note for note in profile.quality.notes if STAYS not in note]


def record_two_modules(gpu):
    """Returns the profile, and whether its GPU figures are right."""
    first = Calling(lambda: [gpu.launch(1000) for _ in range(2)])
    second = Calling(lambda: gpu.launch(5000, device=1))
    with Profiler() as profiler:
        first(), second(), gpu.launch(300)
        assert torch.ones(2).sum() == 2
    profile = profiler.profile
    assert by(profile, "op")["aten::ones"] == 1
    placed = {("Calling",): 2, ("Calling#2",): 1, (None,): 1}
    return profile, kernel_calls(profile, "module") == placed and profile.summary.gpu_time_us == 7.3


def check_failure(gpu, function, turns):
    state, before = gpu.state, threads_and_files()
    state.finalized = state.synchronized = 0
    gpu.fail(function, turns)
    profile, right = record_two_modules(gpu)
    notes, context = " ".join(profile.quality.notes), (function, turns, profile.quality.notes)
    failed = state.turn > turns.start
    assert right or warnings_of(profile), context
    assert (profile.summary.kernels or 0) <= 4, context
    assert not state.finalized or state.synchronized >= 2, context
    if failed and turns == range(FOREVER) and function in NEEDED_TO_ATTACH:
        assert profile.summary.gpu_time_us is None, context
        assert function in notes, context
    assert threads_and_files() == before, context
    gpu.fail("")
    gpu.call()  # without a synchronisation, finalizing waits for a launch
    if profile.summary.kernels is not None and not state.finalized:
        assert STAYS in notes, context
    if state.pushed:  # what CUPTI would not take back stays for good
        assert function == "cuptiActivityPopExternalCorrelationId"
        gpu.pop_all()
    profile, right = record_two_modules(gpu)
    assert right and not warnings_of(profile), (*context, profile.quality.notes)
    assert (state.subscribed, state.kinds_enabled, state.pushed) == (0, 0, 0), context
    return failed


@pytest.mark.parametrize("turns", [1, pytest.param(24, marks=pytest.mark.long)])
@both_ways
@isolated
def test_every_call_fails_in_turn(library, slot_taken, turns):
    warnings.simplefilter("ignore")
    gpu = StandIn(library)
    gpu.state.slot_taken = slot_taken
    record_two_modules(gpu)
    reached = set()
    for function in FUNCTIONS:
        for turn in range(turns):
            if not check_failure(gpu, function, range(turn, FOREVER)):
                break
            if turns > 1:
                check_failure(gpu, function, range(turn, turn + 1))
            reached.add(function)
    assert reached >= {name for name in FUNCTIONS if not name.startswith("cupti")}
    assert ("cuptiActivityPushExternalCorrelationId" if slot_taken else "cuptiFinalize") in reached


@isolated
def test_a_version_that_cannot_be_read_is_refused(library):
    gpu = StandIn(library)
    gpu.fail("cuptiGetVersion")
    with pytest.warns(RuntimeWarning, match="API version 0"):
        assert record_two_modules(gpu)[0].summary.kernels is None


@isolated
def test_a_clock_that_fails_after_its_first_reading_is_named(library):
    gpu = StandIn(library)
    gpu.state.ticks_per_ns = 3
    with pytest.warns(RuntimeWarning, match="cuptiGetTimestamp"), Profiler():
        gpu.fail("cuptiGetTimestamp")
        gpu.launch()


@isolated
def test_replays_of_a_graph_do_not_hide_a_buffer_that_cannot_be_read(library):
    gpu = StandIn(library)
    gpu.fail("cuptiActivityGetNextRecord", range(3, FOREVER))
    with pytest.warns(RuntimeWarning, match="cuptiActivityGetNextRecord"), Profiler():
        correlation = gpu.call(b"cuGraphLaunch")
        for node in range(1, 11):
            gpu.record(correlation, gpu.now(), gpu.now() + 1000, node=node)


@isolated
def test_records_behind_an_incomplete_one_are_counted_as_lost(library):
    gpu = StandIn(library)
    gpu.state.readable_records, gpu.state.withhold = 3, True
    with Profiler() as profiler:
        for _ in range(10):
            gpu.launch()
    assert (profiler.profile.summary.kernels, profiler.profile.quality.lost_records) == (3, 7)


@both_ways
@isolated
def test_a_launch_that_the_driver_refuses_is_no_lost_record(library, slot_taken):
    gpu = StandIn(library)
    gpu.state.slot_taken = slot_taken
    with Profiler() as profiler:
        gpu.launch()
        gpu.state.launch_result = 701  # too many resources, as autotuners meet
        gpu.call()
    assert (profiler.profile.summary.kernels, profiler.profile.quality.lost_records) == (1, 0)


@both_ways
@isolated
def test_records_left_from_an_earlier_recording_are_not_the_next_ones(library, slot_taken):
    gpu = StandIn(library)
    gpu.state.slot_taken, gpu.state.withhold = slot_taken, True
    gpu.fail("cuCtxSynchronize")
    with Profiler(detach=False) as earlier:
        gpu.launch()
        gpu.record(gpu.call(), gpu.now() - 5000 * MS, gpu.now() - 4000 * MS)
    assert "kept stop from waiting" in " ".join(earlier.profile.quality.notes)
    gpu.fail("")
    time.sleep(0.002)
    profile, right = record_two_modules(gpu)
    assert right
    assert (profile.quality.lost_records, warnings_of(profile)) == (0, [])


@both_ways
@isolated
def test_any_mix_of_lost_late_and_timeless_records_adds_up(library, slot_taken):
    gpu = StandIn(library)
    gpu.state.slot_taken = slot_taken
    for seed in range(10):
        chance, launched = random.Random(seed), []
        gpu.state.next_correlation = 2**32 - 7 * chance.randrange(100)  # one id is 0
        modules = [Calling(lambda n=n, to=launched: to.append((gpu.call(), n))) for n in (1, 2, 3)]
        lengths, lost = [], 0
        with Profiler() as profiler:
            for module in modules + chance.choices(modules, k=100):
                module()
            chance.shuffle(launched)
            for correlation, number in launched:
                fate, start = chance.choice("....zrdn"), gpu.now()
                times = {".": (start, start + 1000 * number), "z": (0, 0), "r": (start, start - 1)}
                if fate in times:
                    gpu.record(correlation, *times[fate], stream=chance.randrange(3))
                gpu.state.dropped += fate == "d"  # or else CUPTI says nothing of it
                lost += fate != "."
                lengths += [number] * (fate == ".")
                if chance.random() < 0.2:
                    gpu.end_buffer()
        profile = profiler.profile
        assert profile.quality.lost_records == lost, seed
        assert profile.summary.gpu_time_us == sum(lengths), seed
        assert list(map(lengths.count, (1, 2, 3))) == [
            kernel_calls(profile, "module")[name,] for name in ("Calling", "Calling#2", "Calling#3")
        ]
        assert_rows_add_up(profile)
        del modules, module


@both_ways
@isolated
def test_launches_before_an_inner_recording_are_not_lost_by_it(library, slot_taken):
    gpu = StandIn(library)
    gpu.state.slot_taken = gpu.state.withhold = slot_taken
    with Profiler():
        gpu.launch()
        with Profiler() as inner:
            gpu.launch()
            gpu.end_buffer()
            inner.profile  # noqa: B018
    assert (inner.profile.summary.kernels, inner.profile.quality.lost_records) == (1, 0)


@isolated
def test_the_step_in_which_the_ids_wrap_exports_its_own_kernels(library, tmp_path):
    gpu = StandIn(library)
    gpu.state.next_correlation = 2**32 - 7 * 14 - 3
    with Profiler() as profiler:
        for _ in range(3):
            for _ in range(10):
                gpu.launch()
            profiler.step()
    for steps, kernels in ((0, 10), (1, 10), (2, 10), (None, 30)):
        profiler.export_chrome_trace(tmp_path / "trace.json", steps)
        trace = read_trace(tmp_path / "trace.json")
        assert len(spans(trace, "kernel")) == kernels
        assert_well_formed(trace)


@isolated
def test_past_the_caps_on_launches_in_flight_and_on_gpus_all_is_counted(library):
    gpu, launches = StandIn(library), 70_000
    with Profiler(timeline="off") as profiler:
        waiting = []
        Calling(lambda: waiting.extend(gpu.call() for _ in range(launches)))()
        for correlation in waiting:
            gpu.record(correlation, start := gpu.now(), start + 1000)
        gpu.launch(device=63), gpu.launch(device=64)
    profile = profiler.profile
    assert (profile.summary.kernels, profile.quality.lost_records) == (launches + 1, 1)
    unplaced = launches - kernel_calls(profile, "module")["Calling",]
    assert unplaced >= launches - 2**16
    assert f"{unplaced:,} GPU records matched no launch" in " ".join(profile.quality.notes)


@isolated
def test_buffers_past_the_cap_are_counted_while_the_collector_is_held_up(library):
    gpu = StandIn(library)
    with Profiler() as profiler:
        gpu.state.clock_hangs = True
        for _ in range(300):
            gpu.launch()
            gpu.end_buffer()
        gpu.state.clock_hangs = False
    profile = profiler.profile
    assert profile.summary.kernels in (256, 257)  # it may have taken one before it hung
    assert f"{300 - profile.summary.kernels} GPU records were dropped" in profile.quality.notes[0]


@isolated
def test_buffers_are_read_while_a_flush_takes_long(library):
    gpu = StandIn(library)
    with Profiler() as profiler:
        gpu.state.flush_hangs = True
        while not gpu.state.flushing:
            time.sleep(0.01)
        for _ in range(600):
            gpu.launch()
            gpu.end_buffer()
            time.sleep(0.001)
        gpu.state.flush_hangs = False
    assert (profiler.profile.summary.kernels, profiler.profile.quality.lost_records) == (600, 0)
