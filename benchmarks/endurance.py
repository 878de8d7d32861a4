"""The resident memory of a long recording, with changing shapes and threads that come and go.

It saves as it goes, like a job that is left on. A save needs memory for a moment, and malloc keeps
some of it, by amounts that swing by tens of MiB. So malloc gives that back twice, after a sixth of
the run and at its end, and the run fails if the resident size then differs by 2 MiB.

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
NEW_NAMES_A_STEP = 20  # so that the cap on names is reached before the first comparison


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB


def held_mib() -> float:
    """The least of some readings, since one may fall into a save."""
    readings = []
    for _ in range(10):
        ctypes.CDLL(None).malloc_trim(0)
        readings.append(resident_mib())
        time.sleep(0.5)
    return min(readings)


def side_job(model: nn.Module, number: int) -> None:
    for part in range(NEW_NAMES_A_STEP):
        with torch.profiler.record_function(f"request {number}.{part}"):
            pass
    with torch.no_grad(), torch.profiler.record_function(f"request {number}"):
        model(torch.randn(random.randint(1, 300), 32))


def run(
    seconds: float, limit_pct: float | None, output: Path
) -> tuple[list[float], list[float], int]:
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    head = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    readings, held, steps = [], [], 0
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
                if len(readings) % 6 == 0:
                    print(
                        f"{time.monotonic() - start:6.0f} s {steps:9,} steps, "
                        f"{min(readings[-6:]):.1f} to {max(readings[-6:]):.1f} MiB resident",
                        flush=True,
                    )
                if len(readings) in (READINGS // 6, READINGS):
                    held.append(held_mib())
                    print(f"{held[-1]:.1f} MiB without what malloc keeps", flush=True)
    return readings, held, steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--max-overhead", type=float, help="sample, instead of recording it all")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "endurance.tprof")
        readings, held, steps = run(60 * options.minutes, options.max_overhead, output)
        summary, size = load(output).summary, output.stat().st_size
    growth = held[1] - held[0]
    print(
        f"{summary.recorded_steps:,} of {steps:,} steps recorded, {summary.op_calls:,} operators; "
        f"the file has {size / MIB:.1f} MiB; growth {growth:.2f} MiB; "
        f"at most {max(readings) - held[0]:.1f} MiB more for saves and in malloc"
    )
    if options.json:
        figures = {"steps": steps, "resident_mib": readings, "held_mib": held}
        options.json.write_text(json.dumps(figures))
    return int(growth > ALLOWED_MIB or summary.steps != steps)


if __name__ == "__main__":
    sys.exit(main())
