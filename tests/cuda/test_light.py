"""Steps' spans and the card's sensors, against stand-ins for the driver and for NVML."""

import re
import statistics
import sys
import time
import types
import warnings

import pytest
import torch
from torch import nn

from tests.cuda.standin import MS, StandIn
from tests.support import ROOT, isolated
from torchprof import Profile, Profiler, _core
from torchprof.data.snapshot import Detail
from torchprof.live.session import JobSession
from torchprof.record import cuda
from torchprof.record.light import level, sampler
from torchprof.record.recorder import Settings
from torchprof.record.sources import sensors

EVENT_FUNCTIONS = re.findall(r"X\((cu\w+)\)", (ROOT / "csrc/cuda/step_events.h").read_text())


def marking(library):
    warnings.simplefilter("ignore")
    gpu = StandIn(library)
    _core.load_driver(cuda.DRIVER)
    _core.mark_gpu_with(lambda device: 0)
    return gpu


def launch(gpu, milliseconds):
    gpu.state.busy_until = max(gpu.now(), gpu.state.busy_until) + milliseconds * MS


def wait_for(gpu):
    time.sleep(max(0, gpu.state.busy_until - gpu.now()) / 1e9)


def train(gpu, steps, before_step=lambda index: None, **options):
    """The GPU works for 20 ms in each step, which the loop waits for after the optimizer."""
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: launch(gpu, 20))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Profiler(**options) as profiler:
        for index in range(steps):
            before_step(index)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            wait_for(gpu)
            time.sleep(0.004)
    return profiler.profile


@isolated
def test_a_span_is_the_gpus_and_a_wait_for_earlier_work_is_blamed_on_it(library):
    gpu = marking(library)
    sampler.CPU_SHARE = 0.05  # on a busy machine, the usual share may leave the stall one sample
    profile = train(gpu, 40, lambda index: index == 30 and launch(gpu, 400), max_overhead_pct=1)
    spans = sorted(step.gpu_span_us for step in profile.steps if step.gpu_span_us)
    assert len(spans) >= 38 and spans[len(spans) // 4] == pytest.approx(20_000, rel=0.1)
    assert profile.steps[30].gpu_span_us == pytest.approx(420_000, rel=0.05)
    slowest = profile.to_dict()["slow_steps"][0]
    assert (slowest["index"], slowest["function"]) == (31, "wait_for")
    assert slowest["causes"][0]["kind"] == "gpu"
    assert slowest["causes"][0]["extra_time_us"] == pytest.approx(400_000, rel=0.1)
    assert "waiting for the GPU" in " ".join(str(profile).split())


@isolated
def test_nothing_is_recorded_or_asked_during_a_capture_and_nothing_waits(library):
    gpu = marking(library)

    def capture(index):
        gpu.state.capturing = index in (3, 4)

    profile = train(gpu, 8, capture)
    assert [step.index for step in profile.steps if step.gpu_span_us is None] == [3, 4]
    assert gpu.state.calls_in_capture == 0
    launch(gpu, 3_600_000)
    level.READING_GAP_NS = 0
    model, before = nn.Linear(2, 2), gpu.state.events_recorded
    with Profiler() as profiler, torch.no_grad():
        for _ in range(300):
            model(torch.ones(2))
    assert 200 < gpu.state.events_recorded - before <= 256  # its ring of events is full
    assert {step.gpu_span_us for step in profiler.profile.steps} == {None}


@pytest.mark.parametrize("function", EVENT_FUNCTIONS)
@isolated
def test_a_call_that_fails_costs_only_the_spans(library, function):
    gpu = marking(library)
    gpu.fail(function)
    steps = train(gpu, 3).steps
    assert gpu.state.turn and [step.gpu_span_us for step in steps] == [None] * 3
    assert all(step.phase_times_us["forward"] > 0 for step in steps)


class Card(types.ModuleType):
    """It draws 150 W, and has nothing that sets anything."""

    NVMLError, NVML_CLOCK_SM = OSError, 1

    def __init__(self):
        super().__init__("pynvml")
        self.hot, self.users = False, 0
        self.nvmlDeviceGetHandleByUUID = str
        self.nvmlDeviceGetTotalEnergyConsumption = lambda _: int(150e3 * time.monotonic())
        self.nvmlDeviceGetCurrentClocksThrottleReasons = lambda _: 0x40 if self.hot else 0x1
        self.nvmlDeviceGetClockInfo = lambda *_: 200 if self.hot else 2000

    def nvmlInit(self):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1


def with_sensors(library, nvml):
    sys.modules["pynvml"], sensors.INTERVAL_S = nvml, 0.005
    gpu = marking(library)
    sensors.torch = types.SimpleNamespace(
        cuda=types.SimpleNamespace(
            is_initialized=lambda: True,
            get_device_properties=lambda index: types.SimpleNamespace(uuid=index),
        )
    )
    return gpu


@isolated
def test_energy_and_throttling_come_from_nvml_and_explain_a_slow_step(library):
    card = Card()  # the driver has two GPUs in use, of 150 W each
    gpu = with_sensors(library, card)

    def heat(index):
        card.hot = index in (40, 41)
        if index == 40:
            launch(gpu, 400)

    profile = train(gpu, 80, heat, max_overhead_pct=1)
    wall_s = sum(profile.run_time_us.values()) / 1e6
    assert profile.summary.energy_j == pytest.approx(300 * wall_s, rel=0.05)
    assert profile.summary.throttled_pct == pytest.approx(100 * 0.45 / wall_s, rel=0.3)
    causes = profile.to_dict()["slow_steps"][0]["causes"]
    assert {cause["kind"] for cause in causes} == {"gpu", "throttling"}
    assert profile.to_dict()["report"]["sensors"]["busy_pct"] is None and card.users == 0


@isolated
def test_a_card_is_read_less_often_until_it_is_throttled(library):
    card, intervals = Card(), []
    with_sensors(library, card)
    readings = sensors.Sensors(_core.now)
    for number in range(50):
        card.hot = number == 25
        readings.read()
        intervals.append(readings.interval_s() / sensors.INTERVAL_S)
    assert intervals == [1] * 19 + [4] * 6 + [1] * 20 + [4] * 5


@isolated
def test_without_nvml_they_are_unknown(library):
    profile = train(with_sensors(library, None), 5)
    assert (profile.summary.energy_j, profile.summary.throttled_pct) == (None, None)
    assert not [note for note in profile.quality.notes if "failed" in note]


def test_a_week_of_readings_stays_small_and_is_coarser_with_age():
    watch = sensors.Sensors(int)
    for now in range(1, 7 * 86_400 * 10**9, 10**10):
        watch._keep((now, now, 0, 0, 0, 0))
    times = watch.readings()["time"]
    assert len(times) <= sensors.MOST_READINGS and (times[0], times[-1]) == (1, now)
    assert ((times[1:] - times[:-1]) <= 10**10 + (now - times[:-1]) / 32).all()


@isolated
def test_a_replayed_graph_takes_its_time_on_the_gpu_in_live_figures(library):
    gpu, reports, graph = marking(library), [], types.SimpleNamespace()
    replay = _core.as_replay(lambda _: launch(gpu, 20))
    with Profiler(on_report=reports.append), torch.no_grad():
        calls = _core.begin_capture()
        nn.Linear(2, 2)(torch.ones(4, 2))
        _core.end_capture(graph, calls)
        for _ in range(20):
            replay(graph)
            wait_for(gpu)
    assert reports[-1]["inference/steps"] == 21
    assert 19_000 < reports[-1]["inference/p50_us"] < 40_000


def infer_while_idle(gpu, steps, gpu_ms):
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: launch(gpu, gpu_ms))
    session = JobSession(Settings("idle", Detail(gpu=True)), idle=True, describe=dict)
    session.start(session.settings, None)
    with torch.no_grad():
        for _ in range(steps):
            model(torch.ones(4, 2))
            wait_for(gpu)
    session.stop()
    return Profile(session.read())


@pytest.mark.parametrize("gpu_ms", [2, 20])  # short steps are timed on the GPU in turns
@isolated
def test_an_unrecorded_inference_step_lasts_until_its_gpu_work_is_done(library, gpu_ms):
    profile = infer_while_idle(marking(library), 60, gpu_ms)
    (kind,) = profile.step_kinds
    assert kind.steps == 60
    assert kind.p50_us == pytest.approx(1000 * gpu_ms, rel=0.25)
    assert profile.run_time_us["inference"] >= 0.9 * 60 * 1000 * gpu_ms
    assert kind.samples_per_s <= 1.1 * 4 * 1000 / gpu_ms


@pytest.mark.parametrize(
    ("prompts", "loading_s", "gpu_ms", "main"),
    [(1, 0, 0, "decode"), (1, 0.3, 0, "decode"), (1, 0.3, 290, "prefill"), (2, 0, 0, None)],
)
@isolated
def test_a_prefill_that_is_the_runs_first_call_counts_only_with_its_gpu_time(
    library, prompts, loading_s, gpu_ms, main
):
    gpu, model = StandIn(library), nn.Embedding(4, 2)

    def launch_slowly(_, inputs, __):
        if inputs[0].numel() > 1:
            gpu.launch(1000 + gpu_ms * MS)
            time.sleep(loading_s)
        for _ in range(4):
            gpu.launch(1000)
            time.sleep(0.002)

    model.register_forward_hook(launch_slowly)
    with Profiler() as profiler, torch.no_grad():
        for length in [16, 1, 1, 1] * prompts:
            model(torch.ones(1, length, dtype=torch.long))
    report = profiler.profile._report
    first_calls = [one.kind for one in (report, *report.others) if one.is_first_call]
    assert first_calls == ["prefill"] * (prompts == 1) and main in (None, report.kind)
    assert ("token (with warm-up)" in " ".join(str(profiler.profile).split())) == (prompts == 1)


@isolated
def test_an_inference_steps_energy_is_that_of_its_time_on_the_gpu(library):
    report = infer_while_idle(with_sensors(library, Card()), 40, 20).to_dict()["report"]
    assert report["sensors"]["energy_per_step_j"] == pytest.approx(300 * 0.02, rel=0.3)
    assert set(report["checks"]["not_checked"].values()) == {"no step was recorded"}


@pytest.mark.parametrize(("host_ms", "gpu_ms"), [(10, 0), (12, 1), (0, 10)])
@isolated
def test_a_short_call_takes_one_event(library, host_ms, gpu_ms):
    gpu, model, counts, spans_us = marking(library), nn.Linear(2, 2), [], []
    level.READING_GAP_NS = 6 * MS  # which leaves no credit for events between the phases
    model.register_forward_hook(lambda *_: time.sleep(host_ms / 1e3) or launch(gpu, gpu_ms))
    with Profiler() as profiler, torch.no_grad():
        for _ in range(80):
            counts.append(gpu.state.events_recorded)
            began = time.perf_counter()
            model(torch.ones(2))
            wait_for(gpu)
            spans_us.append(1e6 * (time.perf_counter() - began))
            time.sleep(0.004)  # which is no part of the span
    assert counts[72] - counts[40] in range(34, 42)  # 32 + 2, but a busy machine makes steps long
    measured = [step.gpu_span_us for step in profiler.profile.steps[40:] if step.gpu_span_us]
    assert len(measured) >= 38
    assert statistics.median(measured) == pytest.approx(statistics.median(spans_us), rel=0.1)


@pytest.mark.parametrize(("limit_pct", "gap_ms"), [(1, 16), (2, 8), (10, 4)])
@isolated
def test_a_low_limit_gives_very_short_steps_fewer_turns(library, limit_pct, gap_ms):
    gpu, model, counts = marking(library), nn.Linear(2, 2), []
    with Profiler(max_overhead_pct=limit_pct), torch.no_grad():
        for _ in range(2):  # the first second uses up the credit of the start
            began = time.monotonic()
            while time.monotonic() < began + 1:
                model(torch.ones(2))
            counts.append(gpu.state.events_recorded)
    turns = 1000 / gap_ms / 2  # each pays for two events, and takes one or two
    assert 0.7 * turns < counts[1] - counts[0] < 1.7 * turns


@isolated
def test_an_idle_gpu_seldom_waits_for_an_event_and_a_wait_within_a_step_is_named(library):
    gpu, model, before_launch = marking(library), nn.Linear(2, 2), 0
    level.READING_GAP_NS = 8 * MS  # which leaves no credit for more than two events
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def forward_ends(*_):
        nonlocal before_launch
        before_launch += index >= 32 and gpu.state.events_recorded > recorded
        launch(gpu, 20)

    model.register_forward_hook(forward_ends)
    with Profiler(max_overhead_pct=1) as profiler:
        for index in range(64):
            recorded = gpu.state.events_recorded
            launch(gpu, 300 * (index == 55))
            model(torch.ones(2)).sum().backward()
            if index == 55:
                wait_for(gpu)
            optimizer.step()
            wait_for(gpu)
    assert before_launch in range(2, 8)  # one in 16, and the one after a long step
    spans = [step.gpu_span_us for step in profiler.profile.steps[32:]]
    assert statistics.median(spans) == pytest.approx(20_000, rel=0.1)
    slowest = profiler.profile.to_dict()["slow_steps"][0]
    assert (slowest["index"], slowest["causes"][0]["kind"]) == (55, "gpu")


@isolated
def test_spans_hold_where_the_gpu_is_never_idle(library):
    gpu, model = marking(library), nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: launch(gpu, 10))
    launch(gpu, 100)
    with Profiler() as profiler, torch.no_grad():
        for _ in range(80):
            model(torch.ones(2))  # as with a full queue, the host stays 100 ms ahead
            time.sleep(max(0, gpu.state.busy_until - gpu.now() - 100 * MS) / 1e9)
        wait_for(gpu)
    spans = [step.gpu_span_us for step in profiler.profile.steps[40:]]
    assert statistics.median(spans) == pytest.approx(10_000, rel=0.05)
