"""How much slower a CPU load stays after one short recording, and after a stir of its heap alone.

Each variant is a fork that does its one thing once. Then all take turns of one step on one core, in
random order, and a figure is the mean of its steps' ratios to the control's, without outliers.

    python -m benchmarks.heap [--load mlp_training] [--turns 1000]
"""

import argparse
import multiprocessing
import os
import random
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks import loads, tools
from benchmarks.light import timed_s
from benchmarks.overhead import prepare_to_fork

RECORDED_STEPS, BATCHES = 4, 10
FURTHEST = 0.03  # from the median ratio, beyond which a step counts no more


def record(name: str, step: loads.Step) -> None:
    tool = tools.make(name, "full")
    tool.start()
    for _ in range(RECORDED_STEPS):
        step()
    tool.stop()


def stir(step: loads.Step) -> list[torch.Tensor]:
    """Makes 3,000 small tensors, and keeps one in ten."""
    chance = random.Random(0)
    tensors = [torch.empty(chance.randrange(1, 300)) for _ in range(3000)]
    step()
    return tensors[::10]


VARIANTS: dict[str, Callable[[loads.Step], object]] = {
    "control": lambda step: None,
    "second control": lambda step: None,
    "torchprof": lambda step: record("torchprof", step),
    "torch.profiler": lambda step: record("torch.profiler", step),
    "small tensors": stir,
    "then torchprof": lambda step: (stir(step), record("torchprof", step)),
}


def serve(pipe: Connection, variant: str, step: loads.Step) -> None:
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # as in sampling.py
    _kept = VARIANTS[variant](step)
    while pipe.recv():
        pipe.send(timed_s(step))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--load", default="mlp_training", help="a function in benchmarks/loads.py")
    parser.add_argument("--turns", type=int, default=1000)
    options = parser.parse_args()
    prepare_to_fork(cpu_only=True)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    step, context, pipes = getattr(loads, options.load)(), multiprocessing.get_context("fork"), {}
    for _ in range(20):
        step()
    for name in VARIANTS:
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, step), daemon=True).start()
    times: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for _ in range(options.turns):
        for name in random.sample(list(VARIANTS), len(VARIANTS)):
            pipes[name].send(True)
            times[name].append(pipes[name].recv())
    control = times.pop("control")
    for name, own in times.items():
        ratios = np.log(np.divide(own, control))
        ratios = ratios.clip(np.median(ratios) - FURTHEST, np.median(ratios) + FURTHEST)
        means = 100 * np.array([batch.mean() for batch in np.array_split(ratios, BATCHES)])
        print(f"{name:16}{means.mean():+6.2f}% +- {2 * means.std(ddof=1) / BATCHES**0.5:.2f}")


if __name__ == "__main__":
    main()
