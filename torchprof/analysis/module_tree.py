"""The modules by their paths, with repeated blocks folded into one."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from torchprof.analysis.rows import rows
from torchprof.data.snapshot import Snapshot


@dataclass
class ModuleNode:
    """Figures include the modules whose paths lie under this one. Time is the GPU's if it was
    asked for, else the CPU's."""

    name: str  # one piece of a path; "*" for numbered siblings that are alike
    copies: int = 1
    calls: int = 0
    time_us: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase
    flops: int | None = None
    bytes_at_peak: int = 0
    children: dict[str, "ModuleNode"] = field(default_factory=dict)

    @property
    def total_time_us(self) -> float:
        return sum(self.time_us.values())

    def _add_figures(self, other: "ModuleNode") -> None:
        for phase, time in other.time_us.items():
            self.time_us[phase] += time
        if other.flops is not None:
            self.flops = (self.flops or 0) + other.flops
        self.bytes_at_peak += other.bytes_at_peak

    def _absorb(self, twin: "ModuleNode") -> None:
        self._add_figures(twin)
        self.calls += twin.calls
        for name, child in twin.children.items():
            self.children[name]._absorb(child)

    def _outline(self) -> tuple[object, ...]:
        return tuple(sorted((name, child._outline()) for name, child in self.children.items()))

    def _fold(self) -> None:
        """Numbered siblings with the same modules inside are blocks of one kind."""
        alike: defaultdict[object, list[ModuleNode]] = defaultdict(list)
        for child in self.children.values():
            if child.name.isdecimal() and child.children:
                alike[child._outline()].append(child)
        for first, *others in alike.values():
            for twin in others:
                first._absorb(self.children.pop(twin.name))
            if others:
                first.name, first.copies = "*", 1 + len(others)
        for child in self.children.values():
            child._fold()


def module_tree(snapshot: Snapshot, on_gpu: bool) -> ModuleNode:
    """The root has no name, and the figures of everything, in a module or not."""
    root = ModuleNode("")
    for row in rows(snapshot, "module", "phase"):
        own = ModuleNode("", flops=row.flops, bytes_at_peak=row.bytes_at_peak or 0)
        own.time_us[row.phase or "other"] = (row.gpu_time_us or 0.0) if on_gpu else row.cpu_time_us
        node = root
        node._add_figures(own)
        for piece in re.split(r"\.", row.module, maxsplit=64) if row.module else ():
            node = node.children.setdefault(piece, ModuleNode(piece))
            node._add_figures(own)
        node.calls += row.calls
    root._fold()
    return root
