"""The resident memory of a long recording, with changing shapes and threads that come and go.

It saves as it goes, like a job that is left on, and a save needs memory for a moment. So it
compares the lowest readings of the second and the last sixth, and fails if they differ by 2 MiB.

    python -m benchmarks.endurance [--minutes 20] [--max-overhead PCT] [--json FILE]
"""

import argparse
import ctypes
import json
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn

from torchprof import Profiler, load

MIB = 1 << 20
ALLOWED_MIB = 2
READINGS = 120


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB


class _Heap(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: E501, SIM905
    ]


def allocated_mib() -> float:
    """What malloc has given out. The resident size also has what it keeps after a free."""
    describe = ctypes.CDLL(None).mallinfo2
    describe.restype = _Heap
    heap = describe()
    return (heap.uordblks + heap.hblkhd) / MIB


def side_job(model: nn.Module, number: int) -> None:
    with torch.no_grad(), torch.profiler.record_function(f"request {number}"):
        model(torch.randn(random.randint(1, 300), 32))


def run(seconds: float, limit_pct: float | None, output: Path) -> tuple[list[float], int]:
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    head = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    readings, allocated, steps = [], [], 0
    with Profiler(output=output, max_overhead_pct=limit_pct):
        start = time.monotonic()
        while len(readings) < READINGS:
            thread = threading.Thread(target=side_job, args=(head, steps))
            thread.start()
            optimizer.zero_grad()
            model(torch.randn(random.randint(1, 8), random.randint(1, 64), 32)).sum().backward()
            thread.join()
            optimizer.step()
            steps += 1
            if time.monotonic() - start > seconds * (len(readings) + 1) / READINGS:
                readings.append(resident_mib())
                allocated.append(allocated_mib())
                if len(readings) % 6 == 0:
                    elapsed = time.monotonic() - start
                    print(
                        f"{elapsed:6.0f} s {steps:9,} steps; at least {min(readings[-6:]):.1f} MiB "
                        f"resident, {min(allocated[-6:]):.1f} allocated",
                        flush=True,
                    )
    return readings, steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--max-overhead", type=float, help="sample, instead of recording it all")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "endurance.tprof")
        readings, steps = run(60 * options.minutes, options.max_overhead, output)
        summary, size = load(output).summary, output.stat().st_size
    sixth = READINGS // 6
    growth = min(readings[-sixth:]) - min(readings[sixth : 2 * sixth])
    print(
        f"{summary.recorded_steps:,} of {steps:,} steps recorded, {summary.op_calls:,} operators; "
        f"the file has {size / MIB:.1f} MiB; growth {growth:.2f} MiB, "
        f"at most {max(readings) - min(readings[sixth:]):.1f} MiB more while saving"
    )
    if options.json:
        options.json.write_text(json.dumps({"steps": steps, "resident_mib": readings}))
    return int(growth > ALLOWED_MIB or summary.steps != steps)


if __name__ == "__main__":
    sys.exit(main())
