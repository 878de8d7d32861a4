"""Made-up traces, in microseconds, whose predictions can be worked out on paper.

A launch takes 1 us, and its kernel starts 3 us after it, or 2 us after the one before.
"""

import math
import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from tests.data import traces
from tests.data.traces import gpu_work, module, op, span
from torchprof import Profile, _core, load
from torchprof.analysis.idle import _time_within, of_replay, of_typical_step
from torchprof.analysis.replay import PATH_PART, Cost
from torchprof.analysis.unprofiled import TrueTime
from torchprof.data.table import Kind
from torchprof.data.timeline import EVENT

STEPS = 4
LOADING = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def kernel(name, at, start, length, **options):
    return traces.launched(name, at, start, length, **options)


def wait(start, end):
    return span("cuda_runtime", "cudaStreamSynchronize", start, end - start)


@pytest.fixture
def steps_of(tmp_path):
    def profile(length, events_at, count=STEPS):
        events = []
        for index in range(count):
            start = length * (index + 1)
            events += [span("user_annotation", f"ProfilerStep#{index}", start, length)]
            events += events_at(start)
        return load(traces.write(tmp_path / "trace.json", events))

    return profile


def step_us(profile, *args, **where):
    return pytest.approx(profile.what_if(*args, **where).step_time_us, abs=0.01)


def limits(profile):
    return profile.to_dict()["report"]["critical_path_pct"]


def gpu_bound(t):
    """Two kernels of 600 and 300, a wait for them, and 84 of Python."""
    return [
        module("Net_0", t + 1, 30),
        module("Big_0", t + 5, 10),
        op("aten::mm", t + 10, 2),
        *kernel("gemm", t + 10, t + 14, 600),
        op("aten::relu", t + 20, 2),
        *kernel("relu", t + 20, t + 616, 300),
        wait(t + 40, t + 916),
    ]


def test_a_faster_kernel_saves_its_time_where_the_host_waits_for_it(steps_of):
    profile = steps_of(1000, gpu_bound)
    assert step_us(profile, 1) == 1000
    assert step_us(profile, 2, kernel="gemm") == 700
    assert step_us(profile, 2, module="Net_0.Big_0") == 700
    assert step_us(profile, 3, module="Net_0") == 1000 - 400 - 200  # with its children
    assert step_us(profile, 0.5, op="aten::relu") == 1300
    assert profile.what_if(2).saves_us == pytest.approx(450)
    # Without any GPU work, the host has 40 before its wait and 84 after.
    assert step_us(profile, math.inf) == 124
    assert next(iter(limits(profile))) == "gpu"
    assert limits(profile)["gpu"] == pytest.approx(100 * 902 / 997, abs=0.01)


def test_a_faster_host_saves_only_what_the_gpu_does_not_cover(steps_of):
    assert step_us(steps_of(1000, gpu_bound), 2, "host") == 1000 - (11 + 84) / 2


def test_a_faster_kernel_saves_nothing_where_the_gpu_waits_for_the_host(steps_of):
    def events(t):
        return [e for i in range(10) for e in kernel("add", t + 100 * i, t + 100 * i + 4, 30)]

    profile = steps_of(1000, events)
    assert profile.what_if(math.inf).saves_us == pytest.approx(0, abs=0.01)
    assert step_us(profile, 2, "host") == 500
    assert step_us(profile, 10, "host") == 10 * (30 + 2)  # now the GPU is the limit
    assert step_us(profile, 1 / 5) == 10 * (150 + 2)
    assert next(iter(limits(profile))) == "host"
    assert profile.unprofiled.step_time_us == 1000  # another tool's trace stays as recorded
    assert profile.unprofiled.gpu_busy_pct == pytest.approx(30)


def test_a_host_that_runs_ahead_does_not_shorten_the_step(steps_of):
    def events(t):
        return kernel("gemm", t, 104 + 1002 * (t // 100 - 1), 1000)

    profile = steps_of(100, events)
    assert profile.unprofiled.step_time_us == pytest.approx(1002)
    assert step_us(profile, 4) == 252
    assert step_us(profile, 20) == 100


def test_a_launch_into_a_full_queue_is_a_wait_and_not_the_hosts_work(steps_of):
    def events(t):  # each of ten launches returns when a kernel ends, 600 kernels earlier
        first = 1020 * 61 if t > 1020 else 0
        starts = [t + 102 * i for i in range(10)]
        found = [e for at in starts for e in kernel("gemm", at, at + 1020 * 60 + 2, 100)]
        for launch in found[::2]:
            launch["dur"] = 102
        earlier = [e for i in range(600) for e in kernel("gemm", i + 1, 1022 + 102 * i, 100)]
        return found + ([] if first else earlier)

    profile = steps_of(1020, events)
    assert step_us(profile, 1) == 1020
    assert step_us(profile, 2) == 10 * (50 + 2)


def test_a_collective_hides_behind_computing_until_that_is_faster(steps_of):
    def events(t):
        return [
            *kernel("first", t, t + 4, 200),
            *kernel("ncclAllReduce", t + 10, t + 206, 500, stream=9),
            *kernel("second", t + 20, t + 206, 700),
            wait(t + 30, t + 906),
        ]

    profile = steps_of(1000, events)
    assert step_us(profile, math.inf, kernel="ncclAllReduce") == 1000
    assert step_us(profile, 7, kernel="second") == 1000 - 200
    assert step_us(profile, 2, kernel="first") == 900  # the collective follows it


def test_communication_and_data_are_named_as_limits(steps_of):
    def reducing(t):
        return [*kernel("ncclAllReduce", t, t + 4, 900), wait(t + 10, t + 904)]

    def loading(t):
        name = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        return [span("user_annotation", name, t, 800), *kernel("gemm", t + 900, t + 904, 50)]

    assert next(iter(limits(steps_of(1000, reducing)))) == "communication"
    profile = steps_of(1000, loading)
    assert next(iter(limits(profile))) == "data"
    assert "Data loading limits the step" in str(profile)
    assert step_us(profile, math.inf, "host", phase="data") == 200


def test_a_copy_to_pageable_memory_blocks_the_host(steps_of):
    def events(t):
        return [
            *kernel("gemm", t, t + 4, 800),
            span("cuda_runtime", "cudaMemcpyAsync", t + 10, 800, correlation=t + 10),
            gpu_work("Memcpy DtoH (Device -> Pageable)", t + 806, 2, t + 10, category="gpu_memcpy"),
        ]

    assert step_us(steps_of(1000, events), 2, kernel="gemm") == 600


def test_a_step_that_polls_for_the_gpu_waits_for_it(steps_of):
    assert step_us(steps_of(1000, lambda t: kernel("gemm", t, t + 4, 950)), 2) == 1000 - 475


def test_on_the_cpu_a_part_saves_its_own_time(steps_of):
    def events(t):
        return [module("Net_0", t, 900), op("aten::mm", t + 100, 500), op("aten::add", t + 700, 50)]

    profile = steps_of(1000, events)
    assert step_us(profile, 5, "host", op="aten::mm") == 600
    assert step_us(profile, math.inf, "both", module="Net_0") == 100
    assert step_us(profile, 2, "host") == 500
    assert step_us(profile, 2, "gpu") == 1000
    assert profile.unprofiled.gpu_busy_pct is None


@pytest.mark.parametrize("seed", range(20))
def test_any_timeline_replays_as_recorded_and_never_slower_for_a_speedup(seed, steps_of):
    def events(t):
        chance, found, now, free = random.Random(seed), [], t, {7: 0, 9: 0}
        for number in range(40):
            now += chance.randint(2, 60)
            stream = chance.choice([7, 7, 9])
            start = max(now + chance.randint(4, 9), free[stream] + chance.randint(2, 4))
            if chance.random() < 0.2:
                start = max(start, max(free.values()) + 2)
            free[stream] = start + chance.randint(1, 90)
            found += kernel(f"k{number % 3}", now, start, free[stream] - start, stream=stream)
            if chance.random() < 0.1 or number == 39:
                found.append(wait(now + 2, now := max(free.values()) + 3))
        return found

    profile = steps_of(10_000, events)
    replay = profile._report.true.replay
    assert replay.mean_ns(replay.unchanged, Cost()) == 10_000_000
    recorded, replayed = replay.segments[0].events, replay.outcomes[0].segment.events
    launched = replay.gpu_ns[:-1] > 0
    assert np.array_equal(recorded[launched], replayed[launched])
    for on in ("gpu", "host", "both"):
        times = [profile.what_if(speedup, on).step_time_us for speedup in (1, 1.5, 4, math.inf)]
        assert times == sorted(times, reverse=True)


@pytest.mark.parametrize("seed", range(5))
def test_events_that_make_no_sense_replay_to_times_in_order(seed):
    chance = np.random.default_rng(seed)
    for _ in range(100):
        events = np.zeros(count := int(chance.integers(1, 300)), EVENT)
        events["start"] = chance.integers(-10, 10**6, count)
        events["end"] = events["start"] + chance.integers(-10, 10**5, count)
        events["kind"] = chance.integers(Kind.PHASE, len(Kind), count)
        for column, values in {"track": 80, "link": 4, "value": 4, "flags": 32}.items():
            events[column] = chance.integers(0, values, count)
        roles = chance.integers(0, len(_core.STALLS), count) | _core.ON_HOST
        bounds = np.sort(chance.integers(0, 10**6, chance.integers(1, 9)))
        replay = _core.Replay(
            events, roles.astype(np.uint8), chance.integers(-2, count + 2, count), bounds
        )
        factors = chance.choice([0, 0.5, 1, 3], (3, count + 1))
        finished, _, path = replay.run(*factors, 0.3, 20_000, 1000, True)
        assert (np.diff(np.frombuffer(finished, np.int64)) >= 0).all()
        assert (np.frombuffer(path, PATH_PART)["owner"] <= count).all()


def optimizing(t, launch_every):
    """A misaligned product of 3 ms, and 100 small kernels."""
    product = op("aten::mm", t, 5, dims=[[8192, 768], [768, 50257]])
    product["args"]["Input type"] = ["c10::BFloat16"] * 2
    events, free = [product, *kernel("gemm", t, t + 4, 3000)], t + 3004
    for index in range(100):
        at = t + 10 + launch_every * index
        free = max(at + 4, free + 2) + 3
        events += [op("aten::add", at, launch_every), *kernel("add", at, free - 3, 3)]
    return [*events, wait(t + 10 + 100 * launch_every, max(free, t + 11 + 100 * launch_every))]


@pytest.fixture
def on_an_h100(tmp_path):
    def profile(length, launch_every):
        events = []
        for index in range(STEPS):
            events += [span("user_annotation", f"ProfilerStep#{index}", length * index, length)]
            events += optimizing(length * index, launch_every)
        card = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9}
        return load(traces.write(tmp_path / "trace.json", events, deviceProperties=[card]))

    return profile


def test_a_fix_that_waits_for_another_says_so_and_comes_after_it(on_an_h100):
    profile = on_an_h100(10_020, 100)
    first, second = profile.findings
    assert (first.id, second.id) == ("launch-bound", "misaligned-shape")
    # With graphs, the GPU's own 3,000 + 100 x 3 are left.
    assert first.expected_us == pytest.approx(10_020 - 3300, abs=20)
    assert first.expected_us <= first.saves_us <= 10_020 - 3300
    assert second.expected_us == second.saves_us == 0
    assert second.fix.endswith("It saves nothing until launch-bound is fixed.")
    plan = profile.to_dict()["report"]["plan"]
    assert [fix["id"] for fix in plan] == ["launch-bound", "misaligned-shape"]
    at_peak_us = 2 * 8192 * 768 * 50257 / 989e6
    assert 300 + at_peak_us < plan[1]["step_time_us"] < 300 + 2 * at_peak_us
    assert "Plan, from 10.0 ms: launch-bound, 3.3" in str(profile)


def test_the_same_fix_saves_its_time_where_the_gpu_is_the_limit(on_an_h100):
    (finding,) = on_an_h100(3510, 10).findings
    at_peak_us = 2 * 8192 * 768 * 50257 / 989e6
    assert 3000 - 2 * at_peak_us < finding.expected_us < finding.saves_us <= 3000 - at_peak_us + 1


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"speedup": 0}, ValueError, "above 0"),
        ({"speedup": math.nan}, ValueError, "above 0"),
        ({"speedup": "2"}, TypeError, "above 0"),
        ({"on": "cpu"}, ValueError, "'gpu', 'host' or 'both'"),
        ({"modul": "Net_0"}, ValueError, "unknown key 'modul'"),
        ({"module": "Net"}, ValueError, "nothing in these steps has module='Net'"),
        ({"memory_kind": "activations"}, ValueError, "takes no time"),
        ({"step_kind": "eval"}, ValueError, "no steps are of the kind"),
    ],
)
def test_a_wrong_question_is_refused_with_its_cause(arguments, error, words, steps_of):
    with pytest.raises(error, match=words):
        steps_of(1000, gpu_bound).what_if(**arguments)


def test_idle_time_is_of_the_headlines_step_where_one_step_stands_out(tmp_path):
    events, start = [], 1000
    for index, length in enumerate([1000] * 6 + [9000] + [1000] * 5):
        events += [span("user_annotation", f"ProfilerStep#{index}", start, length)]
        events += kernel("gemm", start + 10, start + 14, 300)
        start += length
    snapshot = load(traces.write(tmp_path / "trace.json", events))._snapshot
    replay = TrueTime(snapshot).replay
    mean = of_replay(replay)
    assert mean.total_us == pytest.approx(700 + 8000 / 12)
    idle = of_typical_step(replay, mean)
    assert (idle.step_us, idle.total_us) == pytest.approx((1000, 700))


def test_a_rare_wait_for_data_is_a_finding_and_not_the_typical_steps_limit(tmp_path):
    events, start = [], 1000
    for index, wait_us in enumerate([1] * 10 + [40_000] + [1] * 9):
        events += [
            span("user_annotation", f"ProfilerStep#{index}", start, 1000 + wait_us),
            span("user_annotation", LOADING, start + 1, wait_us),
            *kernel("gemm", start + wait_us + 10, start + wait_us + 14, 900),
            wait(start + wait_us + 20, start + wait_us + 914),
        ]
        start += 1000 + wait_us
    snapshot = load(traces.write(tmp_path / "trace.json", events))._snapshot
    own = msgspec.structs.replace(snapshot.run, versions={"torchprof": "0.1.0"}, warmed_up=True)
    profile = Profile(replace(snapshot, run=own))
    assert next(iter(limits(profile))) == "gpu"
    (finding,) = (one for one in profile.findings if one.id == "data-loading")
    assert finding.saves_us > 900
    assert 0.66 < profile._report.review.share(finding) < 0.8  # 40 of 60 ms, less our cost


@pytest.mark.parametrize("seed", range(20))
def test_time_within_steps_is_what_counting_each_moment_gives(seed):
    chance = np.random.default_rng(seed)
    bounds, spans = (np.sort(chance.integers(0, 60, (n, 2))) for n in (seed % 6, 9))
    covered = {moment for start, end in bounds for moment in range(start, end)}
    expected = [len(covered.intersection(range(start, end))) for start, end in spans]
    assert _time_within(bounds, *spans.T).tolist() == expected
