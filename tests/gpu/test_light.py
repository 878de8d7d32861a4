"""The light level on a GPU: CUDA events, captures, failed allocations and the card's sensors."""

import statistics
import threading
import time

import pytest
import torch
from torch import nn

from tests.support import MIB
from torchprof import Profiler

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*max_overhead_pct cannot")]


def training(width=2048, batch=4096):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).cuda()
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.0), torch.randn(batch, width).cuda()

    def step():
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    torch.cuda.synchronize()
    return model, step


@pytest.mark.parametrize(("width", "host_s"), [(2048, 0), (8, 0.004)], ids=["gpu", "host"])
def test_spans_agree_with_torchs_events_and_a_backlog_is_blamed_on_the_gpu(width, host_s):
    (model, step), big, pairs = training(width), torch.randn(8192, 8192, device="cuda"), []
    model[1].register_forward_hook(lambda *_: time.sleep(host_s))
    big @ big
    with Profiler(max_overhead_pct=1) as profiler:
        for index in range(120):
            if index == 80:
                [big @ big for _ in range(8)]
            pairs.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            pairs[-1][0].record()
            step()
            pairs[-1][1].record()
            torch.cuda.synchronize()
            time.sleep(0.006)  # which is no part of the span
    steps = profiler.profile.steps[20:75]
    expected = statistics.median(1e3 * start.elapsed_time(end) for start, end in pairs[20:75])
    assert statistics.median(s.gpu_span_us for s in steps) == pytest.approx(expected, rel=0.05)
    assert all(one.live_bytes > big.nbytes for one in steps)
    slowest = next(s for s in profiler.profile.to_dict()["slow_steps"] if s["index"] in (80, 81))
    assert slowest["causes"][0]["kind"] == "gpu", slowest


@pytest.mark.parametrize("options", [{}, {"max_overhead_pct": 1}], ids=["always", "sampled"])
def test_a_capture_beside_a_thread_that_ends_steps_replays_right(options):
    model, inputs, graph = (
        nn.Linear(64, 64).cuda(),
        torch.randn(8, 64).cuda(),
        torch.cuda.CUDAGraph(),
    )
    on_cpu, done = nn.Linear(4, 4), threading.Event()

    def keep_stepping():
        torch.cuda.synchronize()  # so that it has a context, in which to record events
        ready.set()
        while not done.wait(0.002):
            on_cpu(torch.ones(4))

    ready, other = threading.Event(), threading.Thread(target=keep_stepping)
    with Profiler(**options) as profiler, torch.no_grad():
        for _ in range(40):
            expected = model(inputs)
            time.sleep(0.002)
        other.start()
        ready.wait()
        try:
            with torch.cuda.graph(graph):
                for _ in range(10):
                    output = model(inputs)
                    time.sleep(0.005)
        finally:
            done.set()
            other.join()
        graph.replay()
        assert torch.equal(output, expected)
        for _ in range(8):
            time.sleep(0.01)
            model(inputs)
        torch.cuda.synchronize()
    assert any(step.gpu_span_us for step in profiler.profile.steps[-4:])


def test_a_leak_and_running_out_of_memory_between_windows(capsys):
    (model, step), kept = training(256, 256), []
    model[1].register_forward_hook(lambda *_: torch.empty(1 << 40, device="cuda") if full else None)
    with Profiler(max_overhead_pct=1) as profiler:
        for full in [False] * 300:  # noqa: B007 (the hook reads it)
            step()
            kept.append(torch.empty(MIB // 4, device="cuda"))
            time.sleep(0.002)
        full = True
        with pytest.raises(torch.OutOfMemoryError):
            step()
    oom = profiler.profile.oom
    assert (oom.requested_bytes, oom.module, oom.phase) == (4 << 40, "Sequential.1", "forward")
    assert oom.allocated_bytes > 300 * MIB and "Out of memory on cuda:0" in capsys.readouterr().err
    (finding,) = (one for one in profiler.profile.findings if one.id == "memory-growth")
    assert finding.saves_bytes == pytest.approx(300 * MIB, rel=0.1)


def test_energy_and_busy_time_agree_with_nvml_and_the_clock():
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    card = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    _, step = training()
    with Profiler(max_overhead_pct=1) as profiler:
        before_mj, began, busy_s = nvml.nvmlDeviceGetTotalEnergyConsumption(card), time.time(), 0
        while (start := time.time()) < began + 4:
            step()
            torch.cuda.synchronize()
            busy_s += time.time() - start
            time.sleep(time.time() - start)
        used_j = (nvml.nvmlDeviceGetTotalEnergyConsumption(card) - before_mj) / 1e3
    summary, sensors = profiler.profile.summary, profiler.profile.to_dict()["report"]["sensors"]
    print(
        f"{summary.energy_j=} {used_j=} {busy_s=} {sensors=} {profiler.profile._snapshot.sampling}"
    )
    assert summary.energy_j == pytest.approx(used_j, rel=0.15)
    assert 0 <= summary.throttled_pct <= 100 and sensors["clock_mhz"] > 100
    if nvml.nvmlGpmQueryDeviceSupport(card).isSupportedDevice:
        assert sensors["busy_pct"] == pytest.approx(100 * busy_s / 4, abs=10)
