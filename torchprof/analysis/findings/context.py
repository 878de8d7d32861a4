"""What the checks read: a profile's nodes, and helpers that select and sum them per step."""

import re

import numpy as np
from numpy.typing import NDArray

from torchprof.analysis import roofline
from torchprof.analysis.changes import Matching
from torchprof.analysis.findings.finding import SMALLEST_SHARE, NotCheckedError
from torchprof.analysis.idle import Idle
from torchprof.analysis.module_tree import folded
from torchprof.analysis.replay import Change, Replay
from torchprof.analysis.segments import nearest
from torchprof.analysis.unprofiled import TrueTime
from torchprof.data.cached import cached_property
from torchprof.data.snapshot import Snapshot
from torchprof.data.table import CPU, PHASES, Integers, Kind, whole_column

Mask = NDArray[np.bool_]
Amounts = NDArray[np.float64]

_MISSING_DETAIL = {
    "ops": "no operators",
    "shapes": "no shapes",
    "flops": "no FLOPs",
    "memory": "no memory events",
    "gpu": "GPU work was not recorded",
}


def dimensions(shapes: str) -> list[list[int]]:
    """The sizes of each input; empty for one that is not a tensor."""
    inputs = re.findall(r"\[([\d, ]*)\]", shapes)
    return [[int(size) for size in re.findall(r"\d{1,18}", sizes)] for sizes in inputs]


class FindingContext:
    """Masks and amounts have an item for each node. Ranks that were merged count as their mean."""

    def __init__(self, snapshot: Snapshot, true: TrueTime | None = None) -> None:
        self.snapshot, self.run = snapshot, snapshot.run
        self.table, self.strings = snapshot.total.table, snapshot.strings
        self.steps = max(snapshot.total.steps, 1)
        self.each_step = "a step" if snapshot.total.steps else "in all"
        self.on_gpu = bool(self.table["gpu_ns"].any())
        self.card = roofline.peaks(snapshot)
        walls = snapshot.steps["end"] - snapshot.steps["start"]
        self.step_us = float(walls.mean() if len(walls) else snapshot.total.wall_ns) / 1e3
        gpus = max(len(self.run.gpus) / snapshot.processes, 1)
        self.busy_us = self.per_step(self.table["busy_ns"].sum()) / (1e3 * gpus)
        self.true = true or TrueTime(snapshot)
        least_us = self.true.gpu_bound_us
        self.step_us = max(self.step_us, least_us)
        self.true_step_us = max(self.step_us / self.true.slowdown, least_us)
        if snapshot.sampling:  # a window's first step is short, since the GPU has caught up
            self.true_step_us = max(self.true_step_us, self.true.step_us)
        self.memory = snapshot.total.memory.get(snapshot.main_device)
        self.peak_bytes = self.memory.peak_bytes if self.memory else 0
        self.whole_bytes: dict[str, int] = {}  # for a check on other memory than that to fill
        self.whole_us: dict[str, float] = {}  # likewise, on other steps than the recorded ones

    def require(self, *details: str) -> None:
        for name in details:
            if not getattr(self.run.detail, name):
                raise NotCheckedError(_MISSING_DETAIL[name])

    @property
    def idle(self) -> Idle | None:
        return self.true.idle

    def _no_timeline(self) -> NotCheckedError:
        merged = self.snapshot.processes > 1
        return NotCheckedError("load one rank's file for these" if merged else "no timeline")

    def require_idle(self) -> Idle:
        self.require("gpu")
        if self.idle is None:
            raise self._no_timeline()
        return self.idle

    def require_replay(self) -> Replay:
        if self.true.replay is None:
            raise NotCheckedError("no whole step") if self.idle else self._no_timeline()
        return self.true.replay

    @cached_property
    def idle_us(self) -> float:
        return self.idle.total_us if self.idle else max(0.0, self.true_step_us - self.busy_us)

    @cached_property
    def _matching(self) -> Matching | None:
        return Matching(self.true.replay) if self.true.replay else None

    def change(self, host: Amounts | None = None, gpu: Amounts | None = None) -> Change | None:
        """What a fix leaves of each node's own time."""
        return self._matching.change(host, gpu) if self._matching else None

    def shortened(self, chosen: Mask, times_ns: Amounts) -> Amounts:
        """The factors by which the chosen nodes, with all below them, take only so long."""
        before = self.totals(chosen, self.time_ns)
        factors = np.minimum(times_ns / np.maximum(before, 1), 1)
        return np.append(factors, 1)[self.owners(chosen)]

    @property
    def capacity_bytes(self) -> int:
        """0 if it is unknown."""
        device = self.snapshot.main_device
        sizes = [gpu.total_bytes for gpu in self.run.gpus if gpu.index == device - 1]
        return self.run.cpu_memory_bytes if device == CPU else min(sizes, default=0)

    def per_step(self, amount: float) -> float:
        return float(amount) / (self.steps * self.snapshot.processes)

    def matters(self, saves_us: float = 0, saves_bytes: float = 0, step_us: float = 0) -> bool:
        """By default, against the step as it runs without the profiler."""
        return saves_us > SMALLEST_SHARE * (step_us or self.true_step_us) or (
            saves_bytes > SMALLEST_SHARE * self.peak_bytes
        )

    def text(self, column: str, node: int) -> str:
        return self.strings[int(self.table[column][node])]

    def named(self, pattern: str, *kinds: Kind) -> Mask:
        of_kind = np.isin(self.table["kind"], kinds)
        names = np.unique(self.table["name"][of_kind]).tolist()
        matching = [name for name in names if re.search(pattern, self.strings[name])]
        return of_kind & np.isin(self.table["name"], matching)

    def in_phase(self, *phases: str) -> Mask:
        return np.isin(self.table["phase"], [PHASES.index(phase) for phase in phases])

    def owners(self, chosen: Mask) -> Integers:
        """For each node, the nearest chosen one at or above it, or -1."""
        return nearest(self.table["parent"], chosen)

    def below(self, chosen: Mask) -> Mask:
        """The chosen nodes, and all inside them."""
        return self.owners(chosen) >= 0

    def children(self, chosen: Mask) -> Mask:
        mask: Mask = np.append(chosen, False)[self.table["parent"]]
        return mask

    def totals(self, chosen: Mask, amounts: Amounts | Integers) -> Amounts:
        """For each chosen node, its amount plus those below it, down to the next chosen nodes."""
        return np.bincount(self.owners(chosen) + 1, amounts, len(chosen) + 1)[1:].astype(float)

    @cached_property
    def time_ns(self) -> Integers:
        """Each node's GPU time if the profile has GPU work, else its CPU time."""
        return self.table["gpu_ns" if self.on_gpu else "cpu_ns"]

    @cached_property
    def flops(self) -> Amounts:
        return whole_column(self.table, "flops")

    @cached_property
    def bytes_moved(self) -> Amounts:
        return whole_column(self.table, "moved")

    def held(self, *kinds: str) -> Integers:
        """The bytes of these kinds at the peak; of any kind if none is given."""
        chosen = self.named(f"^({'|'.join(kinds) or '.*'})$", Kind.MEMORY)
        if self.snapshot.processes == 1:
            chosen &= self.table["tag"] == self.snapshot.main_device
        return np.where(chosen, self.table["bytes_at_peak"], 0) // self.snapshot.processes

    @cached_property
    def modules(self) -> Integers:
        """For each node, the name of its module, or 0."""
        return np.append(self.table["name"], 0)[self.owners(self.table["kind"] == Kind.MODULE)]

    @cached_property
    def _by_module(self) -> tuple[Integers, Integers]:
        order = np.argsort(self.modules, kind="stable")
        return order, self.modules[order]

    def nodes_of(self, module: int) -> Integers:
        """Their indices, without a pass over the table."""
        order, modules = self._by_module
        return order[slice(*np.searchsorted(modules, [module, module + 1]))]

    def where(self, amounts: Amounts | Integers) -> str | None:
        """The source line and module with the largest amount. Repeated blocks count as one."""
        sums = np.bincount(self.modules, amounts)
        alike: dict[str, list[int]] = {}
        for name in np.flatnonzero(sums > 0).tolist():
            alike.setdefault(folded(self.strings[name]), []).append(name)
        if not alike:
            return None
        module, names = max(alike.items(), key=lambda item: sums[item[1]].sum())
        lines = np.append(self.table["line"], 0)[self.owners(self.table["line"] > 0)]
        line = int(np.bincount(lines, amounts * np.isin(self.modules, names)).argmax())
        op = self.owners(self.table["kind"] == Kind.OP)[amounts.argmax()]
        module = module if len(names) > 1 else self.strings[names[0]]
        return place(self.strings[line], module) or (self.text("name", op) if op >= 0 else None)

    def outermost(self, amounts: Amounts | Integers) -> str | None:
        """Like `where`, but names an outermost module, for a finding about a whole model."""
        models = (self.table["kind"] == Kind.MODULE) & ~self.children(self.modules > 0)
        return self.where(self.totals(models, amounts)) or self.where(amounts)


def place(line: str, module: str) -> str | None:
    return " in ".join(part for part in (line, module) if part) or None
