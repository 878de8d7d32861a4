"""What the light level costs, against the same steps with no profiler at all.

One process takes turns with and without the hooks, step by step, so that both meet the host at the
same speed. The light level's threads run beside both, so their time is given apart.

A step of 10 ms gives the cost end to end. For a finer figure a tiny step is timed alone, and 10 ms
of other work before each leave the caches as cold as a real step would.

    python -m benchmarks.light [--device cuda] [--seconds 240]
"""

import argparse
import math
import os
import random
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from torchprof import _core
from torchprof.data.snapshot import Detail
from torchprof.data.step_kinds import TRACKED_STEP
from torchprof.record.engine import ENGINE
from torchprof.record.light.level import AMPLE_LIMIT_PCT, LightLevel
from torchprof.record.sources import sensors

STEP_S, LIMIT_PCT = 0.01, 0.3
SETTLING_S = 8  # readings are more frequent at the start of a run
BATCHES = 20  # of consecutive steps, whose means give the interval
# The host's noise has long tails. So the difference between two steps counts for at most this much
# more or less than the mean, which is more than any one piece of our own work takes.
FURTHEST_US = 300
LOADS = ("wide", "deep", "tiny")  # on a GPU, the host limits the last two
CLUTTER = np.ones(1 << 20)

Times = tuple[np.ndarray, np.ndarray]


def training(device: str, width: int, batch: int, layers: int = 4) -> Callable[[], None]:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    inputs = torch.randn(batch, width, device=device)

    def step() -> None:
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def timed_s(step: Callable[[], None]) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def other_work() -> None:
    deadline = time.perf_counter() + STEP_S
    while time.perf_counter() < deadline:
        CLUTTER.sum()


def size_for_ten_milliseconds(build: Callable[[int], Callable[[], None]]) -> int:
    size = 256
    for _ in range(4):
        step = build(size)
        size = math.ceil(size * STEP_S / statistics.median(timed_s(step) for _ in range(25)))
    return size


def build(device: str, load: str) -> Callable[[], None]:
    if load == "wide":
        width = 2048 if device == "cuda" else 256
        batch = size_for_ten_milliseconds(lambda batch: training(device, width, batch))
        return training(device, width, batch)
    if load == "deep":
        layers = size_for_ten_milliseconds(lambda layers: training(device, 8, 8, layers))
        return training(device, 8, 8, layers)
    return training(device, 8, 8, 1)


class Hooks:
    """The three that a step passes through. They are switched without making objects, since a
    step's time depends on where its own are placed by more than the light level costs."""

    def __init__(self) -> None:
        backward = torch.autograd._engine_run_backward
        self._backward = {False: backward, True: _core.as_backward(backward)}

    def switch(self, on: bool) -> None:
        _core.unhook_modules()
        _core.unhook_optimizers()
        _core.hook_modules(nn.Module._call_impl, None)  # off or on, this resets Python's caches
        _core.hook_optimizer(torch.optim.SGD.step.__wrapped__, None)
        if not on:
            _core.unhook_modules()
            _core.unhook_optimizers()
        torch.autograd._engine_run_backward = self._backward[on]


def take_turns(step: Callable[[], None], between: Callable[[], object], seconds: float) -> Times:
    """The microseconds of the watched steps and of the others."""
    times: dict[bool, list[float]] = {True: [], False: []}
    hooks, chance, deadline = Hooks(), random.Random(0), time.monotonic() + seconds
    while time.monotonic() < deadline or len(times[True]) < BATCHES:
        for watched in chance.choice([(True, False), (False, True)]):
            hooks.switch(watched)
            between()
            times[watched].append(1e6 * timed_s(step))
    hooks.switch(False)
    return np.array(times[True]), np.array(times[False])


def limited_mean(values: np.ndarray) -> float:
    """Huber's estimate."""
    mean = np.median(values)
    for _ in range(50):
        mean = values.clip(mean - FURTHEST_US, mean + FURTHEST_US).mean()
    return mean


def with_interval(estimate: Callable[[np.ndarray], float], added_us: np.ndarray) -> str:
    means = [estimate(batch) for batch in np.array_split(added_us, BATCHES)]
    error = 2.09 * statistics.stdev(means) / math.sqrt(BATCHES)  # Student's t at 95%
    return f"{statistics.fmean(means):.1f} +- {error:.1f} us"


def compare(device: str, load: str, seconds: float) -> None:
    step, between = build(device, load), other_work if load == "tiny" else int
    step()
    ENGINE.prepare(Detail(memory=True, gpu=True))
    tracker = _core.StepTracker()
    light, cores = LightLevel(tracker), os.sched_getaffinity(0)
    # Half of the time is in watched steps. At half the limit, each has its usual readings.
    light.prepare(True, True, AMPLE_LIMIT_PCT / 2, lambda: None)
    light.start()
    tracker.start(True)
    os.sched_setaffinity(0, [max(cores)])
    take_turns(step, between, SETTLING_S)
    before = light.thread_ns, light.native.steps_cost_ns, tracker.deferred_steps
    watched, others = take_turns(step, between, seconds)
    after = light.thread_ns, light.native.steps_cost_ns, tracker.deferred_steps
    os.sched_setaffinity(0, cores)
    tracker.stop()
    light.close()
    thread_ns, own_ns, deferred = np.subtract(after, before) / len(watched)
    added_us = watched - others
    steps = np.frombuffer(tracker.read(), TRACKED_STEP)
    print(
        f"A {load} step of {others.mean():,.0f} us, {len(others):,} pairs: it adds "
        f"{with_interval(limited_mean, added_us)}, and by the plain mean "
        f"{with_interval(np.mean, added_us)}. By its own clocks: {own_ns / 1e3:.1f} us a step, "
        f"{thread_ns / 1e3:.1f} on the thread that runs Python, and a sample "
        f"{light.native.sampler_ns / light.native.samples()[4] / 1e3:.0f} us on its own thread. "
        f"Of the steps, {deferred:.0%} were deferred, and "
        f"{np.mean(steps['gpu_span_ns'] > 0):.1%} have a span on the GPU.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--seconds", type=float, default=240)
    options = parser.parse_args()
    print(f"The limit is {1e4 * LIMIT_PCT * STEP_S:.0f} us of 10 ms; intervals are of 95%.")
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # waking its thread is most of the noise
    sensors.CALM_INTERVALS = SETTLING_S // 2  # which also ends within that time
    for load in options.loads:
        compare(options.device, load, options.seconds / len(options.loads))


if __name__ == "__main__":
    main()
