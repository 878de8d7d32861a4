"""What a recording adds to each operator, as more threads run operators at once.

    python -m benchmarks.threads [--threads 1 2 4 8] [--tools ...]

Each thread runs a TorchScript loop, which does not hold the GIL. A step lasts until the slowest
thread ends, so waiting for a lock counts. The floor shows what the machine and torch cause.
"""

import argparse
import functools
import math
import os
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import loads, tools
from benchmarks.overhead import add_tool_argument, figures_of, prepare_to_fork, print_counts
from benchmarks.targets import Target, print_targets
from benchmarks.turns import SECOND_CONTROL, Rota

OPERATORS = 12_000  # a thread and step; with fewer, waking the threads would be much of it


def in_place(values: torch.Tensor, other: torch.Tensor, times: int) -> torch.Tensor:
    for _ in range(times):
        values.add_(other)
    return values


def allocating(values: torch.Tensor, other: torch.Tensor, times: int) -> torch.Tensor:
    for _ in range(times):
        values = values + other
    return values


LOOPS = (in_place, allocating)


def shares_its_core(cpu: int) -> bool:
    """Whether it is a second hardware thread, to be used last."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.exists() and int(re.split("[,-]", siblings.read_text())[0]) != cpu


def on_threads(loop: torch.jit.ScriptFunction, threads: int) -> loads.Step:
    pool, together = ThreadPoolExecutor(threads), threading.Barrier(threads)
    cpus = sorted(sorted(os.sched_getaffinity(0), reverse=True), key=shares_its_core)

    def run(index: int) -> None:
        os.sched_setaffinity(0, {cpus[index % len(cpus)]})
        values, other = torch.zeros(256), torch.ones(256)
        together.wait()
        with torch.jit.optimized_execution(False):  # or the operators may be fused
            loop(values, other, OPERATORS)

    return lambda: list(pool.map(run, range(threads)))


def growth(title: str, first: tuple[float, float], most: tuple[float, float]) -> Target:
    """Each is the nanoseconds added, and their noise."""
    if min(first[0], most[0]) <= 0:
        return Target(title, None, 1.2)
    ratio = most[0] / first[0]
    return Target(title, ratio, 1.2, noise=math.hypot(most[1], ratio * first[1]) / first[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cores = os.sched_getaffinity(0)
    fitting = [count for count in (1, 2, 4, 8) if count <= len(cores)]
    parser.add_argument("--threads", nargs="+", type=int, default=fitting)
    add_tool_argument(parser, ["torchprof", "floor"])
    parser.add_argument("--detail", choices=("shapes", "full"), default="full")
    parser.add_argument("--seconds", type=float, default=1.5, help="a process and load")
    options = parser.parse_args()
    counts = sorted(options.threads)
    warnings.simplefilter("ignore")
    prepare_to_fork(cpu_only=True, with_floor="floor" in options.tools)
    builders = {
        f"{loop.__name__} {count}": functools.partial(on_threads, torch.jit.script(loop), count)
        for loop in LOOPS
        for count in counts
    }
    entrants = {variant: (variant, options.detail) for variant in options.tools}
    rota = Rota(entrants, builders, cores, options.seconds, turn_s=0.005)
    list(rota.run(after=False))
    figures = {load: figures_of(result, entrants) for load, result in rota.results.items()}
    width, targets = max(28, *map(len, entrants)), []
    for loop in LOOPS:
        names = [f"{loop.__name__} {count}" for count in counts]
        own_ns = [1e9 * rota.results[load].step_s() / OPERATORS for load in names]
        print(f"\n{loop.__name__ + ', ns an operator':{width}}", *(f"{n:10}" for n in counts))
        print(f"{'control':{width}}", *(f"{ns:10.0f}" for ns in own_ns))
        for variant in (SECOND_CONTROL, *entrants):
            if variant in rota.failures:
                continue
            cells = [(figures[load][variant], ns) for load, ns in zip(names, own_ns, strict=True)]
            added = [
                ((cell["recording"] - 1) * ns, cell["recording_noise"] * ns) for cell, ns in cells
            ]
            print(
                f"{variant:{width}}", *(f"{ns:+.0f} ±{noise:.0f}".rjust(10) for ns, noise in added)
            )
            if tools.kind_of(variant) == "torchprof" and len(counts) > 1:
                title = f"{variant}, {loop.__name__}: most added, over that at {counts[0]}"
                targets.append(growth(title, added[0], max(added[1:])))
    print_counts(figures)
    print_targets(targets)


if __name__ == "__main__":
    main()
