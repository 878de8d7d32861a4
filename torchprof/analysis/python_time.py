"""How much of a step goes to plain Python, outside the model and in loading data."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from torchprof.analysis import functions, watched
from torchprof.analysis.functions import OPERATOR, Owner, Stacks, is_library
from torchprof.data.cached import cached_property
from torchprof.data.columns import Rows
from torchprof.data.samples import PHASES, Samples
from torchprof.data.snapshot import Snapshot

FEWEST_SAMPLES = 20  # for shares to mean anything


@dataclass
class Call:
    """A node of the tree of calls: a function, or one of its lines."""

    share: float = 0  # of the step
    children: dict[str, "Call"] = field(default_factory=dict)


class PythonTime:
    """Of a snapshot's one kind of step, or of all of it if it has no steps."""

    def __init__(self, snapshot: Snapshot, samples: Samples) -> None:
        self._snapshot, self.stacks = snapshot, Stacks(samples)
        self.rows = functions.in_steps(snapshot, samples)
        self.samples = int(self.rows["samples"].sum())
        self.total_ns = max(int(self.rows["ns"].sum()), 1)

    def in_phases(self, *phases: str) -> Rows:
        """Without the time in operators."""
        rows = self.rows[self.rows["state"] != OPERATOR]
        return np.extract(np.isin(rows["phase"], [PHASES.index(phase) for phase in phases]), rows)

    def owners(self, rows: Rows) -> list[Owner]:
        """The costliest first."""
        return sorted(self.stacks.owners(rows).values(), key=lambda owner: -owner.ns)

    def helpers_of_the_model(self) -> list[Owner]:
        """The program's own functions that its modules call. A module's time is known anyway."""
        return [
            owner
            for owner in self.owners(self.in_phases("forward", "backward", "optimizer"))
            if not (
                is_library(owner.code.file) or owner.in_loop or owner.code.name.endswith("forward")
            )
        ]

    @cached_property
    def other_thread(self) -> Owner | None:
        """The function in which threads that run no steps held the GIL longest."""
        sums = self.stacks.samples.sums
        return next(iter(self.owners(sums[sums["state"] == functions.OTHER_THREAD])), None)

    def step_us(self, recorded_us: float) -> float:
        """The mean of the steps that were sampled, given that of the recorded ones."""
        return watched.mean_us(self._snapshot) or recorded_us

    def tree(self, phase: str) -> Call:
        """From the innermost function that is on every stack. A function's own time is by line."""
        rows, stacks, root = self.in_phases(phase), self.stacks, Call()
        by_frame = Counter[int]()
        for frame, time_ns in rows[rows["frame"] > 0][["frame", "ns"]].tolist():
            by_frame[frame] += time_ns
        for frame, time_ns in by_frame.items():
            codes = [stacks.code(at) for at in reversed([*stacks.path(frame)])]
            names = [f"{code.name} ({code.file.rpartition('/')[2]}:{code.line})" for code in codes]
            node = root
            for name in (*names, f"line {stacks.lines[frame]}"):
                node = node.children.get(name) or node.children.setdefault(name, Call())
                node.share += time_ns / self.total_ns
        root.share = sum(child.share for child in root.children.values())
        while len(root.children) == 1:
            (only,) = root.children.values()
            if len(only.children) != 1 or next(iter(only.children)).startswith("line "):
                break
            root = only
        return root


def python_time(snapshot: Snapshot) -> PythonTime | None:
    """None with too few samples."""
    samples = functions.main_process(snapshot)
    found = PythonTime(snapshot, samples) if samples else None
    return found if found and found.samples >= FEWEST_SAMPLES else None
