"""The resident memory of a long recording, with changing shapes and threads that come and go.

    python -m benchmarks.endurance [--minutes 20] [--max-overhead PCT] [--json FILE]

This program grows without a profiler too, so a control takes the same steps in a process of its
own, and the profiler's memory is the difference. The run fails if that rises by 2 MiB after the
first sixth. The recording saves as it goes, like a job that is left on. A save needs memory for a
moment, and malloc keeps some of it, so malloc gives that back before each reading.
"""

import argparse
import ctypes
import json
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

from benchmarks.stopping import resident_mib
from benchmarks.targets import Target, print_targets
from torchprof import Profiler, load

ALLOWED_MIB = 2
READINGS = 12
NEW_NAMES_A_STEP = 20  # so that the cap on names is reached before the first comparison


def held_mib() -> float:
    """The least of some readings, since one may fall into a save."""
    readings = []
    for _ in range(6):
        ctypes.CDLL(None).malloc_trim(0)
        readings.append(resident_mib())
        time.sleep(0.5)
    return min(readings)


def side_job(model: nn.Module, number: int, rows: int) -> None:
    for part in range(NEW_NAMES_A_STEP):
        with torch.profiler.record_function(f"request {number}.{part}"):
            pass
    with torch.no_grad(), torch.profiler.record_function(f"request {number}"):
        model(torch.randn(rows, 32))


class Job:
    """Its state lives in a worker process, between the calls."""

    @classmethod
    def build(cls) -> None:
        cls.model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        cls.head = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
        cls.optimizer = torch.optim.AdamW(cls.model.parameters())
        cls.size, cls.steps = random.Random(0).randint, 0

    @classmethod
    def step(cls) -> None:
        thread = threading.Thread(target=side_job, args=(cls.head, cls.steps, cls.size(1, 300)))
        thread.start()
        cls.optimizer.zero_grad()
        cls.model(torch.randn(cls.size(1, 8), cls.size(1, 64), 32)).sum().backward()
        thread.join()
        cls.optimizer.step()
        cls.steps += 1

    @classmethod
    def run_for(cls, seconds: float) -> tuple[int, float]:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            cls.step()
        return cls.steps, held_mib()

    @classmethod
    def run_to(cls, steps: int) -> float:
        while cls.steps < steps:
            cls.step()
        return held_mib()

    @classmethod
    def start(cls, output: Path, limit_pct: float | None) -> None:
        cls.profiler = Profiler(output=output, max_overhead_pct=limit_pct)
        cls.profiler.start()

    @classmethod
    def stop(cls) -> None:
        cls.profiler.stop()


def measure(seconds: float, limit_pct: float | None, output: Path) -> list[dict[str, float]]:
    context, readings = multiprocessing.get_context("fork"), []
    with (
        ProcessPoolExecutor(1, context, Job.build) as profiled,
        ProcessPoolExecutor(1, context, Job.build) as control,
    ):
        control.submit(Job.run_to, 0).result()
        profiled.submit(Job.start, output, limit_pct).result()
        print(f"{'steps':>10}{'profiled':>10}{'control':>10}{'MiB more':>10}")
        for stretch in [profiled.submit(Job.run_for, seconds / READINGS) for _ in range(READINGS)]:
            steps, ours = stretch.result()
            theirs = control.submit(Job.run_to, steps).result()
            print(f"{steps:10,}{ours:10.1f}{theirs:10.1f}{ours - theirs:10.1f}", flush=True)
            readings.append({"steps": steps, "profiled_mib": ours, "control_mib": theirs})
        profiled.submit(Job.stop).result()
    return readings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--max-overhead", type=float, help="sample, instead of recording it all")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "endurance.tprof")
        readings = measure(60 * options.minutes, options.max_overhead, output)
        summary, size = load(output).summary, output.stat().st_size
    if options.json:
        options.json.write_text(json.dumps(readings))
    steps = readings[-1]["steps"]
    print(
        f"{summary.recorded_steps:,} of {steps:,} steps recorded, {summary.op_calls:,} operators; "
        f"the file has {size / 2**20:.1f} MiB"
    )
    first, *later = (row["profiled_mib"] - row["control_mib"] for row in readings[1:])
    growth = max(later) - first
    print_targets([Target("growth beyond the control's, at most, MiB", growth, ALLOWED_MIB)])
    return int(growth > ALLOWED_MIB or summary.steps != steps)


if __name__ == "__main__":
    sys.exit(main())
