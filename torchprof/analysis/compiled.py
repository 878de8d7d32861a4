"""Figures about torch.compile: its compiles, its graph breaks, and the time in its graphs."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.analysis.segments import nearest
from torchprof.data.snapshot import Snapshot
from torchprof.data.table import PHASES, Kind

REGION = "Torch-Compiled Region: "  # and a compile's id
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+?)_at_\d+ \((.*):(\d+)\)$")


@dataclass(frozen=True)
class GraphBreak:
    """A place where torch.compile ended a graph, and left some code to Python."""

    where: str  # file:line
    reason: str  # torch's
    count: int  # how often torch met it while compiling


@dataclass(frozen=True)
class CompiledFunction:
    function: str
    compiles: int
    compile_time_us: float


@dataclass(frozen=True)
class CompiledTime:
    """On the GPU if there was work on it, else on the CPU."""

    time_us: float
    share_pct: float  # of all such time
    attributed_pct: float  # of this time: its place in the model is known
    shared_pct: float  # of this time: in kernels that several modules share


def graph_breaks(snapshot: Snapshot) -> list[GraphBreak]:
    """The most frequent first."""
    compiles = (snapshot.compiles or {}).values()
    counts = Counter((b.where, b.reason) for compile_ in compiles for b in compile_.breaks)
    return [GraphBreak(where, reason, count) for (where, reason), count in counts.most_common()]


def compiled_functions(snapshot: Snapshot) -> list[CompiledFunction]:
    """The slowest to compile first. What follows a graph break is a function of its own."""
    times: defaultdict[str, list[int]] = defaultdict(list)
    for known in (snapshot.compiles or {}).values():
        if known.time_ns is not None:
            times[_RESUMED.sub(r"\1 after a break (\2:\3)", known.function)].append(known.time_ns)
    found = [CompiledFunction(name, len(each), sum(each) / 1e3) for name, each in times.items()]
    return sorted(found, key=lambda function: -function.compile_time_us)


def markers(snapshot: Snapshot, name: str) -> NDArray[np.bool_]:
    table = snapshot.total.table
    chosen: NDArray[np.bool_] = table["kind"] == Kind.MARKER
    names = table["name"][chosen]
    chosen[chosen] = np.isin(names, [n for n in np.unique(names) if snapshot.strings[n] == name])
    return chosen


def modules_inside_graphs(snapshot: Snapshot) -> int:
    """Their calls, which are worked out from those of their graphs, and are no events."""
    table, graphs = snapshot.total.table, markers(snapshot, _core.COMPILED_GRAPH)
    inside = nearest(table["parent"], graphs) >= 0 if graphs.any() else graphs
    return int(table["calls"][inside & (table["kind"] == Kind.MODULE)].sum())


def compiled_time(snapshot: Snapshot) -> CompiledTime | None:
    """None unless graphs of Inductor's ran."""
    table, graphs = snapshot.total.table, markers(snapshot, _core.COMPILED_GRAPH)
    if not graphs.any():
        return None
    parents = table["parent"]
    times = table["gpu_ns"] if table["gpu_ns"].any() else table["cpu_ns"]
    times = np.where(table["phase"] == PHASES.index("compile"), 0, times)
    inside = nearest(parents, graphs) >= 0
    unknown = nearest(parents, markers(snapshot, _core.UNATTRIBUTED)) >= 0
    unknown |= graphs[parents] & (table["gpu_ns"] > 0)  # replayed, from a capture that was not seen
    shared = nearest(parents, table["fused_with"] > 0) >= 0
    total = int(times[inside].sum())
    if not total:
        return None
    return CompiledTime(
        time_us=total / 1e3,
        share_pct=100 * total / int(times.sum()),
        attributed_pct=100 * int(times[inside & ~unknown].sum()) / total,
        shared_pct=100 * int(times[shared].sum()) / total,
    )
