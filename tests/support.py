"""What many tests share."""

import faulthandler
import functools
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn

from torchprof.analysis.rows import KEYS
from torchprof.record.headers import KEPT_HEADERS, find_cuda_headers

ROOT = Path(__file__).parents[1]
MIB = 1 << 20


def small_model(hidden=64):
    return nn.Sequential(nn.Linear(32, hidden), nn.ReLU(), nn.Linear(hidden, 16))


def by(profile, *keys, figure="calls", **where):
    """One figure of each row, by its key or by the tuple of its keys."""
    return {
        getattr(row, keys[0])
        if len(keys) == 1
        else tuple(getattr(row, key) for key in keys): getattr(row, figure)
        for row in profile.rows(*keys, **where)
    }


def nonzero(figures):
    return {key: value for key, value in figures.items() if value}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def threads_and_files():
    return [len(list(Path("/proc/self", folder).iterdir())) for folder in ("task", "fd")]


def isolated(test):
    """Runs a test in a fork, for those that change the process for good or could crash it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def child():
            faulthandler.dump_traceback_later(150, exit=True, file=sys.__stderr__)
            # An earlier test's garbage may wait, when freed, for a thread that a fork lacks:
            # a process group of gloo's does.
            gc.freeze()
            try:
                test(*args, **kwargs)
                sender.send(None)
            except BaseException:
                sender.send(traceback.format_exc())

        process = context.Process(target=child)
        process.start()
        sender.close()
        try:
            failure = receiver.recv()
        except EOFError:
            failure = "the process died"
        process.join()
        if failure or process.exitcode:
            pytest.fail(f"{failure} (exit status {process.exitcode})", pytrace=False)

    return run


def run_python(code, *, cwd=None, status=0, **environment):
    """Runs source text, or the script at a path."""
    program = [code] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", *program],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == status, result.stderr
    return result


def shared_library(source, folder, *cuda_headers):
    # Those of the extension's build come first, because torch's may be CUDA 12's.
    includes = [f"-isystem{path}" for path in (KEPT_HEADERS, *find_cuda_headers(cuda_headers))]
    library = folder / f"lib{source.stem}.so"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", *includes, source, "-o", library], check=True)
    return library


def torch_profiler_events(function, *activities):
    """The events of torch.profiler as it collects them, before it merges any."""
    activities = [getattr(torch.profiler.ProfilerActivity, name) for name in activities]
    with torch.profiler.profile(activities=activities) as theirs:
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return [e for e in theirs.profiler.kineto_results.events() if not e.is_user_annotation()]


def torch_profiler_gpu_work(function):
    """Calls by name, and their total microseconds."""
    events = torch_profiler_events(function, "CPU", "CUDA")
    events = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    return Counter(e.name() for e in events), sum(e.duration_ns() for e in events) / 1e3


def assert_rows_add_up(profile):
    summary = profile.summary
    assert summary.gpu_time_us is not None, profile.quality.notes
    (everything,) = profile.rows()
    keys = [key for key in KEYS if key != "line"]
    for grouping in [*zip(keys), *zip(keys, keys[3:] + keys[:3], strict=True), keys]:
        rows = profile.rows(*grouping)
        if "device" in grouping and summary.reserved_bytes is not None:
            held = [row for row in rows if row.device != "cpu"]
        else:
            held = rows
        assert sum(row.cpu_time_us for row in rows) == pytest.approx(everything.cpu_time_us)
        assert sum(row.gpu_time_us for row in rows) == pytest.approx(summary.gpu_time_us)
        assert sum(row.flops or 0 for row in rows) == (summary.flops or 0), grouping
        assert sum(row.bytes_at_peak for row in held) == summary.peak_bytes, grouping
        assert sum(row.bytes_allocated for row in held) == everything.bytes_allocated, grouping


def read_trace(path):
    """Strict UTF-8 and strict JSON."""

    def refuse(constant):
        raise ValueError(constant)

    return json.loads(Path(path).read_bytes().decode(), parse_constant=refuse)


def spans(trace, *categories):
    return [e for e in trace["traceEvents"] if e["ph"] == "X" and e["cat"] in categories]


def assert_well_formed(trace):
    """Spans of a host thread nest, each GPU event has one launch, and arrows join the two."""
    events = trace["traceEvents"]
    assert events[0]["ph"] == "M"
    tracks = {}
    for event in events:
        if event["ph"] == "X" and "stream" not in event["args"]:
            start = round(event["ts"] * 1000)
            span = start, start + round(event["dur"] * 1000), event["name"]
            tracks.setdefault((event["pid"], event["tid"]), []).append(span)
    for track in tracks.values():
        open_ends = []
        for start, end, name in sorted(track, key=lambda span: (span[0], -span[1])):
            while open_ends and open_ends[-1] <= start + 2:  # a double holds the time to 1 ns
                open_ends.pop()
            assert start <= end <= (open_ends[-1] + 2 if open_ends else end), name
            open_ends.append(end)
    launches = Counter(
        e["args"]["correlation"] for e in spans(trace, "cuda_driver", "cuda_runtime")
    )
    work = spans(trace, "kernel", "gpu_memcpy", "gpu_memset")
    assert all(launches[event["args"]["correlation"]] == 1 for event in work)
    arrows = defaultdict(Counter)
    for event in events:
        if event["ph"] in "sf":
            arrows[event["cat"], event["ph"]][event["id"]] += 1
    assert arrows["ac2g", "s"] == launches
    assert arrows["ac2g", "f"].total() == len(work)
    assert arrows["fwdbwd", "s"] == arrows["fwdbwd", "f"]
