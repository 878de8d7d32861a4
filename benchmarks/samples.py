"""Where the time that a recording adds goes, by library and by torchprof's function.

    python -m benchmarks.samples [--loads ...] [--tools ...] [--seconds 2] [--top 20] [--lines 0]

A timer interrupts the main thread and autograd's, and notes the instruction. Unlike a count of
instructions, that shows waits for memory. The tools take turns in one process, so only those that
leave nothing behind can be compared. A thread that waits for another is in libc.
"""

import argparse
import bisect
import ctypes
import functools
import os
import re
import subprocess
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import loads, tools
from benchmarks.overhead import add_tool_argument, prepare_to_fork
from benchmarks.turns import CONTROL, finish, pin

PERIOD_NS = 200_000
TURN_S = 0.25
OURS = ("_core", "bridge", "cuda_bridge")


@dataclass
class Sampled:
    addresses: Counter[int] = field(default_factory=Counter)
    steps: int = 0
    seconds: float = 0


def build_sampler() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("sampler.c"), Path(folder, "sampler.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def working_threads() -> list[int]:
    names = {int(path.parent.name): path for path in Path("/proc/self/task").glob("*/comm")}
    return [os.getpid(), *(id for id, path in names.items() if "autograd" in path.read_text())]


def run_for(step: loads.Step, seconds: float) -> tuple[int, float]:
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        step()
        finish()
        steps += 1
    return steps, time.perf_counter() - start


def take_turn(sampler: ctypes.CDLL, step: loads.Step, tool: tools.Control, into: Sampled) -> None:
    tool.start()
    run_for(step, TURN_S / 4)
    threads = working_threads()
    if sampler.begin((ctypes.c_int * len(threads))(*threads), len(threads), PERIOD_NS):
        raise SystemExit("this system has no timers for single threads")
    steps, seconds = run_for(step, TURN_S)
    into.addresses.update((ctypes.c_size_t * sampler.end()).in_dll(sampler, "addresses"))
    into.steps += steps
    into.seconds += seconds
    tool.stop()


def by_file(addresses: Counter[int]) -> dict[str, Counter[int]]:
    """Each file's samples, by their distance from where it begins."""
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    starts = [int(row[0].partition("-")[0], 16) for row in rows]
    paths = [row[5] if len(row) > 5 else "(generated)" for row in rows]
    bases = dict(zip(reversed(paths), reversed(starts), strict=True))
    files: dict[str, Counter[int]] = defaultdict(Counter)
    for address, count in addresses.items():
        path = paths[bisect.bisect(starts, address) - 1]
        files[path][address - bases[path]] += count
    return files


def library_of(path: str) -> str:
    return re.split(r"[.-]", Path(path).name)[0]


@functools.cache
def functions_of(path: str) -> list[tuple[int, str]]:
    listing = subprocess.check_output(["nm", "-nC", "--defined-only", path], text=True)
    rows = (line.split(maxsplit=2) for line in listing.splitlines())
    return [(int(row[0], 16), row[2].replace("(anonymous namespace)::", "")) for row in rows]


def function_at(path: str, offset: int) -> str:
    functions = functions_of(path)
    name = functions[bisect.bisect(functions, offset, key=lambda row: row[0]) - 1][1]
    return re.split(r"[.(]", name)[0]


def line_at(path: str, offset: int) -> str:
    places = subprocess.check_output(["addr2line", "-sie", path, hex(offset)], text=True)
    return " < ".join(line.split()[0] for line in places.splitlines())


def report(load: str, results: dict[str, Sampled], top: int, lines: int) -> None:
    libraries: dict[str, Counter[str]] = defaultdict(Counter)
    places: dict[str, Counter[tuple[str, int]]] = defaultdict(Counter)
    for name, result in results.items():
        sample_us = PERIOD_NS / 1e3 / result.steps
        libraries["a step"][name] = 1e6 * result.seconds / result.steps
        for path, offsets in by_file(result.addresses).items():
            libraries[library_of(path)][name] += offsets.total() * sample_us
            if library_of(path) in OURS and tools.kind_of(name) == "torchprof":
                places[name].update({(path, at): n * sample_us for at, n in offsets.items()})
    width = max(12, *map(len, results))
    print(f"\n{load + ', us a step':32}", *(f"{name:>{width}}" for name in results))
    for library, times in sorted(libraries.items(), key=lambda item: -item[1].total()):
        if max(times.values()) > 0.002 * libraries["a step"][CONTROL]:
            print(f"{library:32}", *(f"{times[name]:{width},.0f}" for name in results))
    for name, times in places.items():
        functions: Counter[str] = Counter()
        for place, us in times.items():
            functions[function_at(*place)] += us
        print(f"In the code of {name}")
        for function, us in functions.most_common(top):
            print(f"{us:9.1f}  {function}")
        for place, us in times.most_common(lines):
            print(f"{us:9.1f}  {function_at(*place)} {place[1]:#x}  {line_at(*place)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [load.__name__ for load in (*loads.GPU_LOADS, *loads.CPU_LOADS)]
    parser.add_argument("--loads", nargs="+", choices=names, default=["mlp_training"])
    add_tool_argument(parser, ["floor", "torchprof"])
    parser.add_argument("--detail", choices=tools.DETAILS, default="full")
    parser.add_argument("--seconds", type=float, default=2, help="a tool and load")
    parser.add_argument("--top", type=int, default=20, help="list this many functions")
    parser.add_argument("--lines", type=int, default=0, help="and this many instructions")
    options = parser.parse_args()
    if others := {*map(tools.kind_of, options.tools)} - {"floor", "torchprof"}:
        parser.error(f"{', '.join(others)} would slow the tools after it")
    warnings.simplefilter("ignore")
    cpu_only = {*options.loads} <= {load.__name__ for load in loads.CPU_LOADS}
    prepare_to_fork(cpu_only, with_floor=True, models=False)
    sampler = build_sampler()
    pin(set(sorted(os.sched_getaffinity(0))[-4:]))
    for load in options.loads:
        step = getattr(loads, load)()
        for _ in range(3):
            step()
        results = {name: Sampled() for name in (CONTROL, *options.tools)}
        for _ in range(max(1, round(options.seconds / TURN_S))):
            for name, result in results.items():
                take_turn(sampler, step, tools.make(name, options.detail), result)
        report(load, results, options.top, options.lines)


if __name__ == "__main__":
    main()
