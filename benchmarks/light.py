"""What the light level costs, against the same steps with no profiler at all.

Two processes take turns, step by step, so that both meet the host at the same speed. One is watched
for a while and then the other, which cancels what differs between them. Where a GPU is the limit,
one process is watched in every other block, since an event makes the card switch processes sooner.

A step of 10 ms gives the cost end to end. For a finer figure a tiny step is timed alone, and 10 ms
of other work before each leave the caches as cold as a real step would.

    python -m benchmarks.light [--device cuda] [--seconds 240]
"""

import argparse
import importlib
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import nn

from torchprof.data.snapshot import Detail
from torchprof.record.policies.policy import Policy
from torchprof.record.recorder import Mode, Settings
from torchprof.record.session import Session

STEP_S, LIMIT_PCT = 0.01, 0.3
SETTLING_STEPS, BLOCK_STEPS = 3, 96
# The host's noise has long tails. So the difference between two steps counts for at most this much
# more or less than the block's mean, which is more than any one piece of our own work takes.
FURTHEST_US = 300
LOADS = ("wide", "deep", "tiny")  # on a GPU, the host limits the last two
CLUTTER = np.ones(1 << 20)


class NeverRecords(Policy):
    limit_pct = 1.0

    def start(self) -> Mode:
        return Mode.OFF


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
        size = math.ceil(size * STEP_S / statistics.median(timed_s(step) for _ in range(7)))
    return size


def serve(pipe: Connection) -> None:
    """Answers each message with the result of the method that it names."""
    worker = Worker()
    while message := pipe.recv():
        pipe.send(getattr(worker, message[0])(*message[1:]))


class Worker:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        torch.autograd.set_multithreading_enabled(False)  # waking its thread is most of the noise
        self.settings = Settings("light", Detail(memory=True, gpu=True))
        self.session = Session(self.settings)

    def choose(self, device: str, load: str) -> tuple[int, ...]:
        if load == "wide":
            width = 2048 if device == "cuda" else 256
            return width, size_for_ten_milliseconds(lambda batch: training(device, width, batch))
        if load == "deep":
            return 8, 8, size_for_ten_milliseconds(lambda layers: training(device, 8, 8, layers))
        return 8, 8, 1

    def build(self, device: str, sizes: tuple[int, ...], between: Callable[[], object]) -> None:
        self.step, self.between = training(device, *sizes), between

    def watch(self, watched: bool) -> None:
        self.session.stop()
        if watched:
            cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))  # for its own threads
            self.session.start(self.settings, NeverRecords(None))
            os.sched_setaffinity(0, cores)

    def pin(self, core: int) -> None:
        os.sched_setaffinity(0, [core])

    def take_step(self) -> float:
        self.between()
        return timed_s(self.step)

    def catch_up(self) -> float:
        """What is still deferred at the end of a block belongs to its steps."""
        return timed_s(lambda: self.session.tracker.count)

    def own_account(self) -> str:
        self.session.stop()
        light, count = self.session.light, self.session.tracker.count
        samples = max(self.session.read().python[0].taken, 1)
        return (
            f"{light.native.steps_cost_ns / count / 1e3:.1f} us a step, and a sample "
            f"{light.native.sampler_ns / samples / 1e3:.0f} us of its own thread"
        )


def ask(pipe: Connection, *message: object) -> Any:
    pipe.send(message)
    return pipe.recv()


def limited_mean(values: np.ndarray) -> float:
    """Huber's estimate."""
    mean = np.median(values)
    for _ in range(50):
        mean = values.clip(mean - FURTHEST_US, mean + FURTHEST_US).mean()
    return mean


def block_us(pipes: list[Connection], watched: int) -> np.ndarray:
    """The steps of each process, while one of them or none is watched."""
    for number, pipe in enumerate(pipes):
        ask(pipe, "watch", number == watched)
    turns = range(SETTLING_STEPS + BLOCK_STEPS)
    times = np.array([[ask(pipe, "take_step") for pipe in pipes] for _ in turns])
    deferred = np.array([ask(pipe, "catch_up") for pipe in pipes])
    return 1e6 * (times[SETTLING_STEPS:] + deferred / BLOCK_STEPS).T


def pair_us(pipes: list[Connection], first: int) -> tuple[float, float, float]:
    """The mean step, and what the light level adds: by the plain mean, and by the limited one."""
    blocks = {watched: block_us(pipes, watched) for watched in (first, 1 - first)}
    added = [blocks[n][n] - blocks[n if len(pipes) > 1 else 1][n - 1] for n in range(len(pipes))]
    return blocks[1][0].mean(), np.mean(added), np.mean([limited_mean(one) for one in added])


def with_interval(values: np.ndarray) -> str:
    # Student's t at 95%, to within 3% from 8 pairs on.
    error = (1.96 + 2.8 / (len(values) - 1)) * statistics.stdev(values) / math.sqrt(len(values))
    return f"{values.mean():.1f} +- {error:.1f} us"


def compare(device: str, load: str, seconds: float) -> None:
    pipes, core = [], max(os.sched_getaffinity(0))
    for _ in range(1 if (device, load) == ("cuda", "wide") else 2):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=(theirs,)).start()
        pipes.append(ours)
    sizes = ask(pipes[0], "choose", device, load)
    for pipe in pipes:
        ask(pipe, "build", device, sizes, other_work if load == "tiny" else int)
        ask(pipe, "pin", core)
    pair_us(pipes, 0)  # a first start loads the bridge and NVML
    pairs, deadline = [], time.monotonic() + seconds
    while len(pairs) < 3 or time.monotonic() < deadline:
        pairs.append(pair_us(pipes, len(pairs) % 2))
    step_us, plain_us, added_us = np.transpose(pairs)
    print(
        f"A {load} step of {step_us.mean():,.0f} us, {len(pairs)} pairs of blocks: it adds "
        f"{with_interval(added_us)}, or {added_us.mean() / STEP_S / 1e4:.3f}% of 10 ms. By the "
        f"plain mean: {with_interval(plain_us)}. By its own clocks: "
        f"{ask(pipes[0], 'own_account')}.",
        flush=True,
    )
    for pipe in pipes:
        pipe.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--seconds", type=float, default=240)
    options = parser.parse_args()
    print(f"The limit is {LIMIT_PCT}% of a step of 10 ms; intervals are of 95%.")
    importlib.import_module("torch._dynamo")  # or each process's optimizer does
    for load in options.loads:
        compare(options.device, load, options.seconds / len(options.loads))


if __name__ == "__main__":
    main()
