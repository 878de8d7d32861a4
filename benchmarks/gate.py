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

import numpy as np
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


class Training:
    def __init__(self, width: int = WIDTH) -> None:
        self.culprit = Layer(WIDTH, width)
        self.model = nn.Sequential(
            Layer(WIDTH, WIDTH), nn.ReLU(), self.culprit, nn.ReLU(), Layer(width, WIDTH)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.batch = torch.randn(64, WIDTH)
        self.recent_s = deque([0.0], maxlen=5)

    def step(self, burnt_share: float) -> float:
        """The share is of a recent step, whatever the machine's speed is now."""
        start = time.perf_counter()
        self.culprit.extra_s = burnt_share * statistics.median_low(self.recent_s)
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        seconds = time.perf_counter() - start
        self.recent_s.append(seconds - self.culprit.extra_s)
        return seconds


def calibrate() -> float:
    """The share to burn. It is under SLOWDOWN, since the rest of the step runs slower after it."""
    training, share, estimates = Training(), SLOWDOWN, []
    with torchprof.Profiler(timeline="off"):
        for _ in range(9):
            turns = [
                [training.step(burnt) for _ in range(20)] for _ in range(20) for burnt in (0, share)
            ]
            plain, slow = (np.percentile(turns[side::2], 10) for side in (0, 1))
            estimates.append(share * SLOWDOWN / (slow / plain - 1))
            share = statistics.median(estimates)
    return share


def record(path: Path, burnt_share: float, width: int) -> None:
    training = Training(width)
    with torchprof.Profiler(output=path, timeline="off"):
        for _ in range(STEPS):
            training.step(burnt_share)


def run(path: Path, burnt_share: float = 0, width: int = WIDTH) -> torchprof.Profile:
    context = multiprocessing.get_context("fork")
    process = context.Process(target=record, args=(path, burnt_share, width))
    process.start()
    process.join()
    return torchprof.load(path)


def trial(folder: Path, burnt_share: float, slowdowns: list[float]) -> dict[str, bool]:
    runs: dict[str, list[torchprof.Profile]] = {kind: [] for kind in KINDS}
    for index in range(RUNS):
        for kind in KINDS:
            runs[kind].append(run(folder / kind / f"{index}.tprof", burnt_share * (kind == "slow")))
    old, equal, slow = runs.values()
    limits = LIMIT | {"flops": 0, "op_calls": 0, "peak_bytes": 0}
    planted = torchprof.compare(old, slow, limits)
    slowdowns.append(planted.totals[0].change_pct)
    blamed = [c.name for c in planted.changes if c.by == "module" and not c.exact]
    wider = torchprof.compare(old[0], run(folder / "wider.tprof", width=WIDTH + 1), {"flops": 0})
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
    burnt_share, slowdowns = calibrate(), []
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(options.trials):
            outcomes = trial((options.keep or Path(scratch)) / str(index), burnt_share, slowdowns)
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
    print(f"the planted slowdown came out as {statistics.median(slowdowns):.0f}% (median)")
    missed = False
    for (name, count), (least, most) in zip(counts.items(), allowed, strict=True):
        print(f"{name:<34}{count:>3}   wanted: {least} to {most}")
        missed |= not least <= count <= most
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
