"""The Chrome trace, which Perfetto and HolisticTraceAnalysis read. C writes the events."""

import contextlib
import gzip
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np

from torchprof import _core
from torchprof.analysis import counter_lanes
from torchprof.analysis.step_kinds import counted_steps
from torchprof.data.columns import LIMIT, Rows
from torchprof.data.files import PathLike, replacing
from torchprof.data.own_head import OwnHead, describe
from torchprof.data.snapshot import Snapshot
from torchprof.data.table import Kind
from torchprof.data.timeline import attribute, is_gpu_work

StepChoice: TypeAlias = int | range | slice | tuple[int, int] | None

STEPS_TRACK = 1 << 23  # above any thread's id
# Times count from a multiple of this, as torch.profiler's do, so that all ranks choose the same.
ORIGIN_PERIOD_NS = 7_889_238 * 10**9


def _chosen_steps(snapshot: Snapshot, choice: StepChoice) -> np.ndarray[Any, np.dtype[np.void]]:
    steps = snapshot.steps
    if choice is None:
        return steps
    if isinstance(choice, int):
        choice = (choice, choice + 1)
    if isinstance(choice, range | slice) and choice.step in (None, 1):
        choice = (choice.start or 0, np.iinfo(np.int64).max if choice.stop is None else choice.stop)
    if not isinstance(choice, tuple | list) or len(choice) != 2:
        raise TypeError(
            f"steps is an index, a range or a pair (first, past the last), not {choice!r}"
        )
    steps = counted_steps(snapshot).steps  # other kinds have indices of their own
    chosen = steps[(steps["index"] >= choice[0]) & (steps["index"] < choice[1])]
    if not len(chosen):
        known = f"steps {steps['index'][0]} to {steps['index'][-1]}" if len(steps) else "no steps"
        raise ValueError(f"none of those steps was recorded: this profile has {known}")
    every = snapshot.steps
    between = (every["start"] >= chosen["start"].min()) & (every["end"] <= chosen["end"].max())
    kept: Rows = every[between & (every["kind"] != chosen["kind"][0]) | np.isin(every, chosen)]
    return kept


def _is_whole(snapshot: Snapshot, steps: Any) -> Any:
    whole = np.zeros(len(steps), bool)
    for piece in snapshot.timeline:
        whole |= (steps["start"] >= piece.complete_from) & (steps["end"] <= piece.end)
    return whole


def _label(name: str, process: int, thread: int, /, **args: object) -> dict[str, object]:
    return {"ph": "M", "name": name, "pid": process, "tid": thread, "ts": 0, "args": args}


def _head(
    snapshot: Snapshot, base_ns: int, gap: str | None, own: OwnHead, metadata: Mapping[str, object]
) -> bytes:
    run = snapshot.run
    head = {
        "schemaVersion": 1,
        # HolisticTraceAnalysis looks for the first `"rank": `, with that space.
        "distributedInfo": {"rank": run.rank or 0, "world_size": run.world_size or 1},
        "deviceProperties": [
            {
                "id": gpu.index,
                "name": gpu.name,
                "totalGlobalMem": gpu.total_bytes,
                "computeMajor": gpu.major,
                "computeMinor": gpu.minor,
                "numSms": gpu.multiprocessors,
            }
            for gpu in run.gpus
        ],
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": base_ns,
        "traceName": run.name,
        **metadata,
        "torchprof": msgspec.to_builtins(own),
        "traceEvents": [
            _label("process_name", run.pid, 0, name=f"{run.name} ({gap})" if gap else run.name)
        ],
    }
    return json.dumps(head).removesuffix("]}").encode()


def _steps_and_labels(
    snapshot: Snapshot, steps: Any, origin: int, streams: set[tuple[int, int, int]]
) -> Iterator[object]:
    pid, table = snapshot.run.pid, snapshot.total.table
    row_ends: list[int] = []  # steps that overlap, such as requests, need rows of their own
    ordered = np.sort(steps[["start", "end", "index", "kind", "id"]], order="start")
    for start, end, index, kind, given_id in ordered.tolist():
        row = next((row for row, until in enumerate(row_ends) if until <= start), len(row_ends))
        row_ends[row : row + 1] = [end]
        args = {"step kind": snapshot.strings[kind], "id": snapshot.strings[given_id]}
        yield {
            "ph": "X",
            "cat": "user_annotation",
            "name": f"ProfilerStep#{index}",
            "pid": pid,
            "tid": STEPS_TRACK + row,
            "ts": (start - origin) / 1e3,
            "dur": (end - start) / 1e3,
            "args": {key: value for key, value in args.items() if value},
        }
    for row in range(max(len(row_ends), 1)):
        name = "steps" + (f", overlapping ({row})" if row else "")
        yield _label("thread_name", pid, STEPS_TRACK + row, name=name)
        yield _label("thread_sort_index", pid, STEPS_TRACK + row, sort_index=-1)
    for thread, name in table[table["kind"] == Kind.THREAD][["tag", "name"]].tolist():
        yield _label("thread_name", pid, thread, name=snapshot.strings[name])
    for gpu in {device - 1 for device, _, _ in streams} - {pid}:
        yield _label("process_name", gpu, 0, name=f"GPU {gpu}")
        yield _label("process_sort_index", gpu, 0, sort_index=(1 << 23) + gpu)
    for device, stream, row in sorted(streams):
        name = f"stream {stream}" + (f", overlapping ({row})" if row else "")
        yield _label("thread_name", device - 1, stream + row * _core.STREAM_ROW_STRIDE, name=name)


def _write_counters(file: Any, samples: Any, origin: int) -> None:
    """A viewer holds a value until the next, so each window of samples ends with zeros."""
    lasts = samples[np.append(samples["start"][1:] != samples["end"][:-1], True)]
    times_us = (np.append(samples["start"], lasts["end"]) - origin) / 1e3
    gpus = np.append(samples["device"], lasts["device"]) - 1
    for name, values in counter_lanes.lanes(samples).items():
        events = np.column_stack([gpus, times_us, np.append(values, np.zeros(len(lasts)))])
        head = f'{{"ph":"C","cat":"counters","name":"{name.replace("%", "%%")}"'
        line = ",\n" + head + ',"pid":%d,"tid":0,"ts":%.3f,"args":{"value":%.1f}}'
        file.write((line * len(events) % tuple(events[times_us.argsort()].flat)).encode())


def _describe_gap(snapshot: Snapshot, missing_steps: int, start: int | None) -> str | None:
    forgot = any(
        piece.complete_from > max(piece.start, start or piece.start) for piece in snapshot.timeline
    )
    if not missing_steps and not forgot:
        return None
    what = f"{missing_steps:,} early steps are" if missing_steps else "the start is"
    return f'{what} missing or incomplete; timeline="full" keeps all'


def write(
    snapshot: Snapshot,
    path: PathLike,
    choice: StepChoice = None,
    metadata: Mapping[str, object] | None = None,
) -> str | None:
    """Returns what the trace lacks, if anything. The trace says so too."""
    if snapshot.processes > 1:
        raise ValueError("merged ranks have no timeline: load one rank's file, and export that")
    if snapshot.run.detail.timeline == "off":
        cause = (
            "no step was recorded" if snapshot.only_timed else 'it was recorded with timeline="off"'
        )
        raise ValueError(f"this profile has no timeline: {cause}")
    steps = _chosen_steps(snapshot, choice)
    start = end = None
    if choice is not None:
        start, end = int(steps["start"].min()), int(steps["end"].max())
    whole = _is_whole(snapshot, steps)
    wanted = snapshot.total.steps if choice is None else len(steps)
    gap = _describe_gap(snapshot, wanted - int(whole.sum()), start)
    first_ns = snapshot.run.unix_offset_ns + (
        snapshot.timeline[0].start if snapshot.timeline else 0
    )
    base_ns = first_ns - first_ns % ORIGIN_PERIOD_NS
    origin = base_ns - snapshot.run.unix_offset_ns
    strings = tuple(json.dumps(text, ensure_ascii=False).encode() for text in snapshot.strings)
    streams: set[tuple[int, int, int]] = set()  # device, stream, row
    assign_stream_rows = _core.stream_row_assigner()
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(replacing(path))
        if os.fspath(path).endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file))
        own = describe(snapshot, origin, start, end, gap)
        file.write(_head(snapshot, base_ns, gap, own, metadata or {}))
        correlations, state = 0, bytearray()
        for piece in snapshot.timeline:
            first_correlation = correlations
            for block in piece.blocks(start, end):
                assign_stream_rows(block)
                file.write(
                    _core.format_trace(
                        block, strings, snapshot.run.pid, origin, first_correlation, state
                    )
                )
                work = block[is_gpu_work(block)]
                rows = work["track"].astype(np.int64) << 8 | work["flags"]
                _, firsts = np.unique(rows << 8 | work["device"], return_index=True)
                streams.update(work[firsts][["device", "track", "flags"]].tolist())
                ids = attribute(block[block["kind"] == Kind.LAUNCH], "correlation")
                correlations = max(correlations, first_correlation + int(ids.max(initial=0)))
        if len(samples := counter_lanes.samples_in(snapshot, start or 0, end or LIMIT)):
            _write_counters(file, samples, origin)
        for event in _steps_and_labels(snapshot, steps[whole], origin, streams):
            file.write(b",\n" + json.dumps(event).encode())
        file.write(b"\n]}\n")
    return gap
