"""What a region costs, whether a million of them stay flat, and how fast a trace is written.

python -m benchmarks.regions
"""

import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

import torchprof
from benchmarks import loads
from benchmarks.overhead import finish, prepare_to_fork
from benchmarks.stopping import resident_mib
from benchmarks.tools import TOOLS, activities
from torchprof.record import cuda

BATCH = 2000
EXPORT_STEPS = 20


def microseconds_each(region: Callable[[str], AbstractContextManager[Any]], batches: int) -> float:
    times = []
    for _ in range(batches):
        start = time.perf_counter()
        for _ in range(BATCH):
            with region("empty"):
                pass
        times.append(1e6 * (time.perf_counter() - start) / BATCH)
    return statistics.median(times)


def our_regions() -> tuple[float, float]:
    microseconds_each(torchprof.profile_context, 100)  # fills the rings
    before = resident_mib()
    cost = microseconds_each(torchprof.profile_context, 1_000_000 // BATCH)
    return cost, resident_mib() - before


def their_regions() -> float:
    with torch.profiler.profile(activities=activities("shapes")):
        return microseconds_each(record_function, 15)


def export(name: str) -> tuple[float, float]:
    """The median seconds of three recordings' exports, and the MB of one."""
    step = loads.gpt2_inference() if torch.cuda.is_initialized() else loads.mlp_training()
    step()
    times = []
    for _ in range(3):
        tool = TOOLS[name]("full")
        tool.start()
        for _ in range(EXPORT_STEPS):
            step()
        finish()
        tool.stop()
        with tempfile.TemporaryDirectory() as folder:
            path, start = Path(folder, "trace.json"), time.perf_counter()
            tool.profiler.export_chrome_trace(str(path))
            times.append(time.perf_counter() - start)
            size = path.stat().st_size / 1e6
    return statistics.median(times), size


def stop_and_export(operators: int) -> tuple[float, float]:
    """Seconds, with stacks and a full timeline."""
    step = loads.tiny_adds()
    profiler = torchprof.Profiler(with_stack=True, timeline="full")
    profiler.start()
    for _ in range(operators // 5000):  # an add_ of a number is five operators
        step()
    start = time.perf_counter()
    profiler.stop()
    stopped = time.perf_counter()
    profiler.export_chrome_trace("/dev/null")
    return stopped - start, time.perf_counter() - stopped


def set_up() -> None:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "torchprof")  # such as a trace that lacks steps
    if cuda.gpu_count():
        torch.zeros(1, device="cuda")


def apart(function: Callable[..., Any], *args: object) -> Any:
    with multiprocessing.get_context("fork").Pool(1, set_up) as pool:
        return pool.apply(function, args)


def main() -> None:
    prepare_to_fork()
    (ours, grew), theirs = apart(our_regions), apart(their_regions)
    print(f"An empty region: {ours:.2f} us; record_function {theirs:.2f} us: {ours / theirs:.2f}")
    print(f"A million more regions grew the process by {grew:.1f} MiB")
    (ours, our_size), (theirs, size) = apart(export, "torchprof"), apart(export, "torch.profiler")
    print(
        f"Export of {EXPORT_STEPS} steps: {ours:.3f} s ({our_size:.0f} MB); torch.profiler "
        f"{theirs:.3f} s ({size:.0f} MB): {theirs / ours:.1f} times faster"
    )
    for operators in (100_000, 1_000_000):
        stop, written = apart(stop_and_export, operators)
        print(f"{operators:,} operators with stacks: stop {stop:.3f} s, export {written:.3f} s")


if __name__ == "__main__":
    main()
