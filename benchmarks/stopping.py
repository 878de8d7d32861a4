"""What a long recording costs at its end: memory, the time to stop, and the first table.

python -m benchmarks.stopping [--cpu] [--steps 200]
"""

import argparse
import multiprocessing
import os
import time
import warnings
from pathlib import Path

from benchmarks import loads
from benchmarks.overhead import finish, prepare_to_fork
from benchmarks.tools import TOOLS


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure(name: str, on_gpu: bool, steps: int) -> tuple[float, float, float, int]:
    warnings.simplefilter("ignore")
    step, tool = loads.gpt2_inference() if on_gpu else loads.mlp_training(), TOOLS[name]("full")
    for _ in range(10):
        step()
    finish()
    before = resident_mib()
    tool.start()
    for _ in range(steps):
        step()
    finish()
    highest, start = resident_mib(), time.perf_counter()
    tool.stop()
    highest, stopped = max(highest, resident_mib()), time.perf_counter()
    tool.profiler.key_averages().table(sort_by="self_cpu_time_total")
    tabled = time.perf_counter()
    return stopped - start, tabled - stopped, max(highest, resident_mib()) - before, tool.count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="a small MLP instead of GPT-2")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    on_gpu = prepare_to_fork(options.cpu)
    print(f"{'':16}{'steps':>7}{'stop s':>9}{'table s':>9}{'grew MiB':>10}{'events':>11}")
    seconds = {}
    for name, factor in (("torchprof", 1), ("torchprof", 10), ("torch.profiler", 1)):
        steps = factor * options.steps
        with multiprocessing.get_context("fork").Pool(1) as pool:
            stop, table, grew, events = pool.apply(measure, (name, on_gpu, steps))
        print(f"{name:16}{steps:7}{stop:9.3f}{table:9.3f}{grew:10.1f}{events:11,}", flush=True)
        seconds.setdefault(name, stop + table)
    print(
        f"Stop and first table: {seconds['torch.profiler'] / seconds['torchprof']:.0f} times faster"
    )


if __name__ == "__main__":
    main()
