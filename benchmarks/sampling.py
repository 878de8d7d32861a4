"""What sampling costs, by its own account and beside a control, and how near its figures come.

A sampled process and two controls take short turns of the same number of steps, in changing order.
The ratios are of total time, since a median would hide the windows. Each is divided by the ratio
from turns before the profiler first starts, which takes out what differs between processes. Between
its turns a process is stopped, so that none of its threads slows the others, and the sampled one's
clock stands still. Last, it records in full.

Where its objects happen to lie changes a process's speed on the CPU by about as much as the limit.
One run's error leaves that out, so `--runs` repeats it all with new processes.

    python -m benchmarks.sampling [--cpu] [--load NAME] [--seconds 61] [--runs 1] [--json FILE]
"""

import argparse
import atexit
import itertools
import json
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import loads
from benchmarks.overhead import prepare_to_fork
from benchmarks.turns import finish, median_and_error
from torchprof import Profile, Profiler, _core
from torchprof.analysis.summary import sampling_overhead_pct
from torchprof.record import autosave
from torchprof.record.light import level
from torchprof.record.sources import sensors

NAMES = ("control", "control again", "sampled")
COSTLIEST = 10
HEAD_START_NS = 86_400 * 10**9


def per_step_us(profile: Profile) -> dict[str, float]:
    """Each module's own time. A graph that was captured earlier has none, but it has kernels."""
    steps, on_gpu = profile.summary.recorded_steps, bool(profile.summary.gpu_time_us)
    for key in ("module", "kernel", "op"):
        times = {
            f"{key} {getattr(row, key)}": (row.gpu_time_us if on_gpu else row.cpu_time_us) / steps
            for row in profile.rows(key)
            if getattr(row, key)
        }
        if any(times.values()):
            return times
    return {}


class Worker:
    def __init__(self, build: Callable[[], loads.Step], folder: str) -> None:
        self.step, self.folder = build(), folder
        self.profiler: Profiler | None = None
        self.paused_at = 0

    def turn(self, steps: int) -> float:
        """Each step waits for the GPU, as a loop that logs its loss does."""
        profiler, step = self.profiler, self.step
        self.resume()
        start = time.perf_counter()
        for _ in range(steps):
            step()
            finish()
            if profiler:
                profiler.step()
        seconds = time.perf_counter() - start
        self.paused_at = _core.now()
        return seconds

    def resume(self) -> None:
        if self.profiler:
            self.profiler._session.tracker.shift_ns -= _core.now() - self.paused_at

    def start(self, limit_pct: float, save: bool, share_of_time: float) -> None:
        # These go by the machine's clock, which runs on through the other processes' turns.
        autosave.INTERVAL_S /= share_of_time
        sensors.INTERVAL_S /= share_of_time
        level.READING_GAP_NS /= share_of_time
        output = Path(self.folder, "sampled.tprof") if save else None
        self.profiler = Profiler(max_overhead_pct=limit_pct, output=output)
        # A step that seems to end before its window began is left out, so the clock starts ahead.
        self.profiler._session.tracker.shift_ns = HEAD_START_NS
        self.profiler.start()
        self.paused_at = _core.now()

    def stop(self) -> dict[str, Any]:
        self.resume()
        self.profiler.stop()
        profile, self.profiler = self.profiler.profile, None
        account = profile._snapshot.sampling
        return {
            "own_account_pct": sampling_overhead_pct(profile._snapshot),
            "run_s": account.wall_ns / 1e9,
            "windows": account.windows,
            "steps": profile.summary.steps,
            "recorded_steps": profile.summary.recorded_steps,
            "costs_ms": {cause: ns / 1e6 for cause, ns in account.costs_ns.items()},
            "lost_records": profile.quality.lost_records,
            "notes": profile.quality.notes,
            "per_step_us": per_step_us(profile),
        }

    def record_fully(self, steps: int) -> dict[str, float]:
        with Profiler() as profiler:
            for _ in range(steps):
                self.turn(1)
                profiler.step()
        return per_step_us(profiler.profile.without_warmup())


def serve(pipe: Connection, build: Callable[[], loads.Step], cores: set[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        # As nearly every program has: libc and libstdc++ take shortcuts until a second one starts.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        worker = Worker(build, folder)
        worker.turn(5)
        os.sched_setaffinity(0, cores)
        while request := pipe.recv():
            pipe.send(getattr(worker, request[0])(*request[1:]))


def side_by_side(turns: list[dict[str, float]], idle: list[dict[str, float]]) -> dict[str, Any]:
    """`own_baseline_pct` needs no turns with the profiler off: it is a process's total over its
    median turn, so it has the windows, but not what every step pays."""
    figures: dict[str, Any] = {}
    for name in NAMES[1:]:
        total = sum(turn[name] for turn in turns) / sum(turn[NAMES[0]] for turn in turns)
        (median, _), (unprofiled, baseline_error) = (
            median_and_error([turn[name] / turn[NAMES[0]] for turn in some])
            for some in (turns, idle)
        )
        differences = [turn[name] - turn[NAMES[0]] for turn in turns]
        mean_s = statistics.fmean(turn[NAMES[0]] for turn in turns)
        error = statistics.stdev(differences) / len(turns) ** 0.5 / mean_s
        figures[name] = {
            "added_pct": 100 * (total / unprofiled - 1),
            "uncorrected_pct": 100 * (total - 1),
            "own_baseline_pct": 100 * (total / median - 1),
            "standard_error_pct": 100 * math.hypot(error, baseline_error),
        }
    return figures


def measure(
    build: Callable[[], loads.Step], options: argparse.Namespace, tell: Callable[..., None]
) -> None:
    context = multiprocessing.get_context("fork")
    cores = set(sorted(os.sched_getaffinity(0))[-4:])
    pipes, workers = {}, {}
    for name in NAMES:
        pipes[name], theirs = context.Pipe()
        workers[name] = context.Process(target=serve, args=(theirs, build, cores), daemon=True)
        workers[name].start()
        atexit.register(workers[name].kill)  # a stopped process would outlast any other signal
        theirs.close()

    def ask(name: str, *request: Any) -> Any:
        os.kill(workers[name].pid, signal.SIGCONT)
        pipes[name].send(request)
        answer = pipes[name].recv()
        os.kill(workers[name].pid, signal.SIGSTOP)
        return answer

    for name in NAMES:  # until all are built
        ask(name, "turn", 1)
    step_s = min(ask(name, "turn", 5) for name in NAMES) / 5
    steps = max(1, round(options.turn / step_s))

    orders = list(itertools.permutations(NAMES))

    def take_turns(seconds: float) -> list[dict[str, float]]:
        turns: list[dict[str, float]] = []
        while seconds > 0 or len(turns) < len(NAMES):
            order = orders[len(turns) % len(orders)]
            turns.append({name: ask(name, "turn", steps) for name in order})
            seconds -= turns[-1]["sampled"]
        return turns

    idle = take_turns(options.seconds / 5)
    ask("sampled", "start", options.limit, options.save, 1 / len(NAMES))
    turns = take_turns(options.seconds)
    result = ask("sampled", "stop")
    sampled = result.pop("per_step_us")
    tell(**result, step_ms=1e3 * step_s, turns=len(turns), **side_by_side(turns, idle))
    full = ask("sampled", "record_fully", max(20, round(min(1.5, options.seconds) / step_s)))
    costliest = sorted(full, key=full.__getitem__, reverse=True)[:COSTLIEST]
    errors = {name: 100 * (sampled.get(name, 0) / full[name] - 1) for name in costliest}
    tell(
        costliest=[[name[:100], full[name], errors[name]] for name in costliest],
        worst_error_pct=max(map(abs, errors.values())),
    )
    for name, worker in workers.items():
        os.kill(worker.pid, signal.SIGCONT)
        pipes[name].send(None)
        worker.join()


def over_runs(runs: list[dict[str, Any]]) -> dict[str, str]:
    percents = {name: [run[name]["added_pct"] for run in runs] for name in NAMES[1:]}
    percents["own account"] = [run["own_account_pct"] for run in runs]
    return {
        name: f"{statistics.fmean(own):.2f} +- {2 * statistics.stdev(own) / len(own) ** 0.5:.2f}"
        for name, own in percents.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="a CPU load, even with a GPU")
    parser.add_argument("--load", help="the name of one function in benchmarks/loads.py")
    parser.add_argument("--seconds", type=float, default=61, help="of sampling, for each load")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--limit", type=float, default=1, help="max_overhead_pct")
    parser.add_argument("--turn", type=float, default=0.05, help="seconds of steps in each turn")
    parser.add_argument("--save", action="store_true", help="with `output` too")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    on_gpu = prepare_to_fork(options.cpu)
    builds = [loads.graph_replay, loads.resnet50_training] if on_gpu else [loads.mlp_training]
    results: dict[str, list[dict[str, Any]]] = {}
    for build in [getattr(loads, options.load)] if options.load else builds:
        runs = results[build.__name__] = []

        def tell(load: str = build.__name__, **figures: Any) -> None:
            results[load][-1].update(figures)
            for name, value in figures.items():
                print(f"{load} {name}: {json.dumps(value)}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))

        for _ in range(options.runs):
            runs.append({})
            measure(build, options, tell)
        if options.runs > 1:
            print(f"{build.__name__}, percent added, with two standard errors: {over_runs(runs)}")


if __name__ == "__main__":
    main()
