"""Each allocation of the extension fails in turn, in a build that has failing_allocator.c.

python -m tests.stress.no_memory LIBRARY, where LIBRARY is the stand-in for CUPTI.
"""

import contextlib
import ctypes
import gc
import itertools
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

from tests.cuda.standin import StandIn
from tests.data import traces
from tests.stress.program import Net, train
from tests.stress.traces_left import traces_left, wait_for
from tests.support import by
from torchprof import GPUMemoryProfiler, Profiler, _core, load

STEPS, FOREVER = 2, 1 << 60
ALLOCATIONS, FIRST, PAST_LAST = (
    ctypes.c_int64.in_dll(ctypes.CDLL(_core.__file__), name)
    for name in ("allocations", "first_failure", "past_last_failure")
)


@contextlib.contextmanager
def failing(first, count):
    ALLOCATIONS.value, FIRST.value, PAST_LAST.value = 0, first, first + count
    try:
        yield
    finally:
        PAST_LAST.value = 0


def figures(profile):
    names = ("steps", "flops", "op_calls", "gpu_time_us", "peak_bytes")
    totals = {name: getattr(profile.summary, name) for name in names}
    return totals | by(profile, "region", "module", "op", "kernel", "phase")


def record(gpu, first, count):
    """Only a start may raise: from then on it is the program that runs."""
    model, regions = Net(gpu.launch), GPUMemoryProfiler()
    profiler = Profiler(with_stack=True, timeline="full")
    with failing(first, count):
        try:
            profiler.start()
        except (MemoryError, OSError):
            return None
        with contextlib.ExitStack() as stack, regions:
            stack.callback(profiler.stop)
            for _ in range(STEPS):
                with regions.profile_context("step"):
                    train(model, 2)
                profiler.step()
    return profiler.profile


def assert_right_or_noted(profile, expected):
    if profile and not set(profile.quality.notes) - set(expected.quality.notes):
        assert not (wrong := figures(profile).items() ^ figures(expected).items()), wrong


@contextlib.contextmanager
def listing_failure(failures, what):
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        place = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        failures.append(what)
        print(f"{what}: {place}: {error!r:.300}", flush=True)


def check_recordings(gpu, failures):
    record(gpu, FOREVER, 0)
    expected = record(gpu, FOREVER, 0)
    before, allocations = traces_left(), ALLOCATIONS.value
    assert allocations > 50 and expected.summary.kernels == STEPS
    for first, count in itertools.product(range(allocations), (1, FOREVER)):
        with listing_failure(failures, f"recording, {'only' if count == 1 else 'from'} {first}"):
            assert_right_or_noted(record(gpu, first, count), expected)
            gpu.call()
            wait_for(before)
    return allocations


def check_reading(folder, failures):
    events = [event for index in range(3) for event in traces.training_step(index)]
    path = traces.write(folder / "trace.json", events)

    def read(first):
        with failing(first, 1), contextlib.suppress(MemoryError):
            profile = load(path)
            profile.rows("op"), profile.export_chrome_trace(folder / "again.json")
            return profile

    expected = read(FOREVER)
    allocations = ALLOCATIONS.value
    for first in range(allocations):
        with listing_failure(failures, f"reading, only {first}"):
            assert_right_or_noted(read(first), expected)
    return allocations


def main(library):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.freeze()
    gpu, failures = StandIn(library), []
    with tempfile.TemporaryDirectory() as folder:
        counts = check_recordings(gpu, failures), check_reading(Path(folder), failures)
    print("{} allocations in recording and {} in reading".format(*counts))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
