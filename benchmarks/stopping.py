"""What a long recording costs at its end: memory, the time to stop, and the first table.

    python -m benchmarks.stopping [--cpu] [--steps 200] [--no-peer]

The processes build their models at once, and then record one after another. torch.profiler goes
first, since its table needs no GPU and takes longer than all the rest. The floor's growth is
CUPTI's own, which is in every tool's.
"""

import argparse
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import loads
from benchmarks.overhead import finish, prepare_to_fork
from benchmarks.targets import Target, print_targets
from benchmarks.tools import TOOLS

LONGER = 10


class Cost(NamedTuple):
    stop_s: float
    table_s: float
    grew_mib: float
    events: int


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Recorder:
    """Its state lives in a worker process, between the calls."""

    @classmethod
    def build(cls, on_gpu: bool) -> None:
        warnings.simplefilter("ignore")
        cls.step = loads.gpt2_inference() if on_gpu else loads.mlp_training()
        for _ in range(10):
            cls.step()
        finish()

    @classmethod
    def record(cls, name: str, steps: int) -> None:
        cls.tool, cls.before = TOOLS[name]("full"), resident_mib()
        cls.tool.start()
        for _ in range(steps):
            cls.step()
        finish()
        cls.highest, start = resident_mib(), time.perf_counter()
        cls.tool.stop()
        cls.stop_s = time.perf_counter() - start
        cls.highest = max(cls.highest, resident_mib())

    @classmethod
    def tabulate(cls) -> Cost:
        start = time.perf_counter()
        if cls.tool.profiler:
            cls.tool.profiler.key_averages().table(sort_by="self_cpu_time_total")
        table_s, grew = time.perf_counter() - start, max(cls.highest, resident_mib()) - cls.before
        counts = cls.tool.counts()
        events = (
            counts["kernels"] + counts["copies"] if "kernels" in counts else counts["operators"]
        )
        return Cost(cls.stop_s, table_s, grew, events)


def measure(runs: list[tuple[str, int]], on_gpu: bool) -> list[Cost]:
    context, tables = multiprocessing.get_context("fork"), []
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in runs]
        for built in [worker.submit(Recorder.build, on_gpu) for worker in workers]:
            built.result()
        for worker, (name, steps) in zip(workers, runs, strict=True):
            worker.submit(Recorder.record, name, steps).result()
            tables.append(worker.submit(Recorder.tabulate))
            if not TOOLS[name].slow_to_stop:
                tables[-1].result()
        return [table.result() for table in tables]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="a small MLP instead of GPT-2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--no-peer", action="store_true", help="leave torch.profiler out")
    options = parser.parse_args()
    on_gpu, steps = prepare_to_fork(options.cpu, with_floor=True), options.steps
    runs = [] if options.no_peer else [("torch.profiler", steps)]
    runs += [(name, n) for n in (steps, LONGER * steps) for name in ("floor", "torchprof")]
    costs = measure(runs, on_gpu)
    print(f"{'':16}{'steps':>7}{'stop s':>9}{'table s':>9}{'grew MiB':>10}{'events':>11}")
    for (name, length), (stop, table, grew, events) in zip(runs, costs, strict=True):
        print(f"{name:16}{length:7}{stop:9.3f}{table:9.3f}{grew:10.1f}{events:11,}")
    *_, floor, ours, longer_floor, longer = costs
    own_mib = ours.grew_mib - floor.grew_mib
    faster = (costs[0].stop_s + costs[0].table_s) / (ours.stop_s + ours.table_s)
    print_targets(
        [
            Target(
                "stop and first table, times faster",
                None if options.no_peer else faster,
                at_least=1000,
            ),
            Target("own memory, beyond the floor's, MiB", own_mib, 32),
            Target(
                f"own memory at {LONGER} times the steps, over that",
                (longer.grew_mib - longer_floor.grew_mib) / own_mib,
                1.1,
            ),
        ]
    )


if __name__ == "__main__":
    main()
