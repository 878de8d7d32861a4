"""How often `compare` raises a false alarm, and how often it catches and places a slowdown.

    python -m benchmarks.gate [--trials 20] [--keep FOLDER]

Each run is a process of its own, forked from one that has imported torch. The runs of a trial
alternate. It exits with 1 if a count misses its limit.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import torch
from torch import nn

import torchprof

RUNS = 5
STEPS = 200
WIDTH = 256
SLOWDOWN = 0.5
LIMIT = {"step_time": 10}
KINDS = ("old", "equal", "slow")
CULPRIT = "Sequential.2"


class Layer(nn.Linear):
    """It can be told to burn CPU time, which changes no exact figure."""

    extra_s = 0.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        until = time.perf_counter() + self.extra_s
        while time.perf_counter() < until:
            pass
        return super().forward(x)


def record(kind: str, path: Path) -> None:
    width = WIDTH + (kind == "wider")
    model = nn.Sequential(
        Layer(WIDTH, WIDTH), nn.ReLU(), Layer(WIDTH, width), nn.ReLU(), Layer(width, WIDTH)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(64, WIDTH)
    recent: deque[float] = deque(maxlen=5)
    with torchprof.Profiler(output=path, timeline="off"):
        for _ in range(STEPS):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            recent.append(time.perf_counter() - start - model[2].extra_s)
            if kind == "slow":  # by a share of a step, whatever the machine's speed is now
                model[2].extra_s = SLOWDOWN * statistics.median_low(recent)


def run(kind: str, path: Path) -> torchprof.Profile:
    process = multiprocessing.get_context("fork").Process(target=record, args=(kind, path))
    process.start()
    process.join()
    return torchprof.load(path)


def trial(folder: Path) -> dict[str, bool]:
    runs: dict[str, list[torchprof.Profile]] = {kind: [] for kind in KINDS}
    for index in range(RUNS):
        for kind in KINDS:
            runs[kind].append(run(kind, folder / kind / f"{index}.tprof"))
    old, equal, slow = runs.values()
    limits = LIMIT | {"flops": 0, "op_calls": 0, "peak_bytes": 0}
    planted = torchprof.compare(old, slow, limits)
    blamed = [c.name for c in planted.changes if c.by == "module" and not c.exact]
    wider = torchprof.compare(old[0], run("wider", folder / "wider.tprof"), {"flops": 0})
    grown = {c.name for c in wider.changes if (c.by, c.metric) == ("module", "flops")}
    return {
        "false alarms, one run a side": torchprof.compare(old[0], equal[0], limits).verdict
        == "regressed",
        "false alarms, five runs a side": torchprof.compare(old, equal, limits).verdict
        == "regressed",
        "slowdowns caught and placed": planted.verdict == "regressed" and blamed[:1] == [CULPRIT],
        "exact changes caught and placed": wider.verdict == "regressed"
        and grown == {CULPRIT, "Sequential.4"},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--keep", type=Path, help="a folder to leave the profiles in")
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        record("old", Path(scratch, "first.tprof"))  # all imports and the bridge, once
        for index in range(options.trials):
            outcomes = trial((options.keep or Path(scratch)) / str(index))
            for name, happened in outcomes.items():
                counts[name] += happened
    trials = options.trials
    allowed = [
        (0, trials // 20),
        (0, trials // 20),
        (trials - trials // 10, trials),
        (trials, trials),
    ]
    print(f"{trials} trials, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, limit {LIMIT}")
    missed = False
    for (name, count), (least, most) in zip(counts.items(), allowed, strict=True):
        print(f"{name:<34}{count:>3}   wanted: {least} to {most}")
        missed |= not least <= count <= most
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
