"""Step time while recording and after it, as a ratio to a process that never profiles.

Every tool has a process of its own, since one tool's residue would taint the next. They take
turns on the same cores. A tool's ratio to the control is divided by its ratio from before it
first started, which takes out what differs between processes. A second control shows the noise.

    python -m benchmarks.overhead [--cpu] [--details shapes,full] [--json FILE]
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import loads
from benchmarks.tools import DETAILS, TOOLS
from torchprof.record import bridge, cuda

UNTIMED_STEPS = 2
CROWDING_BYTES = 6 << 30


def prepare_to_fork(cpu_only: bool = False) -> bool:
    """Does once what every child would, without starting CUDA. Says whether a GPU is used."""
    on_gpu = cuda.gpu_count() > 0 and not cpu_only
    torch.set_num_threads(1)
    bridge.load_bridge()
    if on_gpu:
        bridge.load_cuda_bridge()
        loads.import_models()
    return on_gpu


def finish() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_steps(step: loads.Step, steps: int) -> float:
    """The median step. Each waits for the GPU, as a loop that logs its loss does."""
    times = []
    for _ in range(UNTIMED_STEPS + steps):
        start = time.perf_counter()
        step()
        finish()
        times.append(time.perf_counter() - start)
    return statistics.median(times[UNTIMED_STEPS:])


def serve(pipe: Connection, build: Callable[[], loads.Step], name: str, cores: set[int]) -> None:
    warnings.simplefilter("ignore")
    kind, _, detail = name.partition(" ")
    tool, step = TOOLS[kind](detail), build()
    while request := pipe.recv():
        phase, steps = request
        os.sched_setaffinity(0, cores)
        if phase == "count":
            pipe.send(tool.count())
            continue
        if phase == "recording":
            tool.start()
        seconds = time_steps(step, steps)
        if phase == "recording":
            tool.stop()
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > CROWDING_BYTES:
            torch.cuda.empty_cache()
        pipe.send(seconds)


def measure(
    build: Callable[[], loads.Step], names: list[str], rounds: int, turn_s: float
) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    cores = set(sorted(os.sched_getaffinity(0))[-4:])
    pipes, workers = {}, []
    for name in names:
        pipes[name], theirs = context.Pipe()
        workers.append(
            context.Process(target=serve, args=(theirs, build, name, cores), daemon=True)
        )
        workers[-1].start()
        theirs.close()

    def ask(name: str, phase: str, steps: int = 0) -> Any:
        pipes[name].send((phase, steps))
        return pipes[name].recv()

    step_s = min(ask(name, "before", 3) for name in names)
    steps = max(3, round(turn_s / step_s))
    ratios: dict[str, dict[str, float]] = {}
    for phase in ("before", "recording", "after"):
        turns = []
        for turn in range(rounds):
            order = names[turn % len(names) :] + names[: turn % len(names)]
            turns.append({name: ask(name, phase, steps) for name in order})
        ratios[phase] = {
            name: statistics.median(turn[name] / turn[names[0]] for turn in turns) for name in names
        }
    counts = {name: ask(name, "count") for name in names}
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(None)
        worker.join()
    return {
        "step_ms": 1e3 * step_s,
        "counts": {
            name: count / (steps + UNTIMED_STEPS) for name, count in counts.items() if count
        },
        **{
            phase: {name: ratios[phase][name] / ratios["before"][name] for name in names[1:]}
            for phase in ("recording", "after")
        },
    }


def print_table(title: str, results: dict[str, dict[str, Any]], figure: str, digits: int) -> None:
    print(f"\n{title:28}" + "".join(f"{load:>19}" for load in results))
    for name in next(iter(results.values()))[figure]:
        cells = (f"{result[figure][name]:19.{digits}f}" for result in results.values())
        print(f"{name:28}" + "".join(cells))


def added_time_ratios(results: dict[str, dict[str, Any]], detail: str) -> dict[str, float]:
    """What torchprof adds over what torch.profiler adds. Graph replay runs no operators."""
    added = {
        load: [
            result["recording"][f"{tool} {detail}"] - 1 for tool in ("torchprof", "torch.profiler")
        ]
        for load, result in results.items()
        if load != loads.graph_replay.__name__
    }
    ours, theirs = map(statistics.mean, zip(*added.values(), strict=True))
    return {load: a / b for load, (a, b) in added.items()} | {"mean": ours / theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="the CPU loads, even with a GPU")
    parser.add_argument("--details", default="shapes,full", help=f"any of {','.join(DETAILS)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turn", type=float, default=0.08, help="seconds of steps in each turn")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    on_gpu = prepare_to_fork(options.cpu)
    details = options.details.split(",")
    names = ["control", "control again"]
    names += [f"{tool} {detail}" for detail in details for tool in ("torchprof", "torch.profiler")]
    results = {}
    for build in loads.GPU_LOADS if on_gpu else loads.CPU_LOADS:
        results[build.__name__] = measure(build, names, options.rounds, options.turn)
        if options.json:  # after each load, so that a run cut short keeps what it has
            options.json.write_text(json.dumps(results, indent=1))
    steps = ", ".join(f"{load} {result['step_ms']:.2f} ms" for load, result in results.items())
    print(f"torch {torch.__version__}; a step takes: {steps}")
    print_table("While recording", results, "recording", 2)
    print_table("After stop", results, "after", 2)
    print_table("GPU events a step" if on_gpu else "Operators a step", results, "counts", 1)
    print("\nTime added, as a share of what torch.profiler adds")
    for detail in details:
        shares = added_time_ratios(results, detail)
        print(f"{detail:8}" + "  ".join(f"{load} {share:.2f}" for load, share in shares.items()))


if __name__ == "__main__":
    main()
