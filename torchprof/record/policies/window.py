"""One window of sampling: what it cost, and which part of its recording counts."""

from dataclasses import dataclass, field, replace

from torchprof.analysis.overhead import host_cost_us
from torchprof.data.snapshot import Snapshot
from torchprof.record.policies import budget as budgets


@dataclass
class Window:
    """Its first step makes nodes and wakes CUPTI, and is left out unless its kind ends there."""

    kind: int
    typical_ns: float  # of the steps before it; 0 if unknown
    has_memory: bool
    began: int  # the last change of mode
    costs_ns: dict[str, int] = field(default_factory=lambda: {"starting": 0})
    walls: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)  # of those steps
    last_boundary: int = 0
    gpu_wait_ns: int = 0  # at its end
    attached: bool = False
    keeps_first_step: bool = False
    keep: bool = False
    period: int = 0  # of the slow steps that it is aimed at, if any
    of_requests: bool = False  # it has the first few that begin in it, and none is left out
    other_ends: int = 0  # of requests in a window of a loop's steps, and the other way round

    def slowdown_ns(self, cycle: Snapshot | None) -> int:
        slower_ns = 0
        if self.walls:
            first, *others = self.walls
            slower_ns = budgets.slowdown_ns(first, others, self.gpu_wait_ns, self.typical_ns)
        unfinished_ns = self.began - self.gpu_wait_ns - self.last_boundary
        overlong = max([unfinished_ns, *self.walls[1:]]) > budgets.SPIKE * self.typical_ns
        # No unrecorded step says how long these should have taken.
        if cycle and (overlong or self.of_requests):
            slower_ns = max(slower_ns, round(1e3 * (host_cost_us(cycle) or 0)))
        return slower_ns


def only_slow_steps(cycle: Snapshot) -> Snapshot:
    """A window that was aimed at one is no fair sample of the steps, and stays out of the sums."""
    return Snapshot(cycle.run, cycle.strings, (), slow_steps=cycle.slow_steps)


def only_requests(cycle: Snapshot, named: dict[str, int]) -> Snapshot | None:
    """The rest is what older requests and loops did meanwhile, which is of no whole step."""
    parts = tuple(part for part in cycle.parts if part.steps and part.kind in named)
    steps = cycle.steps[cycle.steps["compute_ns"] >= 0]
    return replace(cycle, parts=parts, steps=steps, slow_steps=()) if parts else None


def without_requests(cycle: Snapshot, named: dict[str, int]) -> Snapshot | None:
    """A window of a loop's steps may have cut them. Only they have no wall time."""
    parts = tuple(part for part in cycle.parts if part.wall_ns or part.kind not in named)
    steps = cycle.steps[cycle.steps["compute_ns"] < 0]
    return replace(cycle, parts=parts, steps=steps) if parts else None
