"""How often sampling can afford a window, going by what windows have cost. Only arithmetic."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Sequence

CAUSES = (
    *("starting", "slower steps", "stopping", "adding up"),
    *("timing steps", "allocator", "watching", "saving"),
)
HEADROOM = 0.85  # of the limit: the next window may cost more than the last
FEWEST_STEPS, MOST_STEPS, WINDOW_NS = 3, 32, 30_000_000
MOST_OVERDRAFTS = (
    24  # windows after which the account is past the limit; later ones must be paid for
)
SPIKE = 3  # times the typical step; recording does not slow one that much
LATER_START_NS = 30_000_000  # what the first window takes beyond this to start happens only once
LONGEST_FIRST_STEP_COST_NS = 250_000_000
# Each time that CUPTI is attached it leaks up to 190 KiB, so the least gap between windows doubles.
FIRST_GAP_NS, LONGEST_GAP_NS, ATTACHES_PER_DOUBLING = 10**9, 600 * 10**9, 16


def typical_ns(walls: Sequence[int]) -> float:
    """A mean, since the host may run ahead of the GPU and catch up; but not of the spikes."""
    most = SPIKE * statistics.median(walls)
    return statistics.fmean(min(wall, most) for wall in walls)


def window_steps(typical: float) -> int:
    return min(max(math.ceil(WINDOW_NS / max(typical, 1)), FEWEST_STEPS), MOST_STEPS)


def slowdown_ns(first: int, others: Sequence[int], gpu_wait: int, typical: float) -> int:
    """How much longer a window's steps took than as many unrecorded ones. A spike is the
    program's own, and counts as one of the window's other steps."""
    recorded = max(statistics.median_low(others) if others else typical, typical)
    first = min(first, round(SPIKE * recorded) + LONGEST_FIRST_STEP_COST_NS)
    total = first + gpu_wait + sum(w if w <= SPIKE * recorded else recorded for w in others)
    return max(0, round(total - typical * (1 + len(others))))


class Budget:
    def __init__(self, limit_pct: float) -> None:
        self.limit_pct = limit_pct
        self.costs_ns: Counter[str] = Counter(dict.fromkeys(CAUSES, 0))
        self.windows = 0
        self._recent: deque[int] = deque(maxlen=3)
        self._attaches = self._overdrafts = 0
        self._last_window_at = 0

    def add_window(self, costs_ns: dict[str, int], elapsed: int, attached: bool) -> None:
        self.costs_ns.update(costs_ns)
        if self.windows == 1:
            self._recent.clear()
        once_ns = 0 if self.windows else max(0, costs_ns["starting"] - LATER_START_NS)
        self._recent.append(sum(costs_ns.values()) - once_ns)
        self.windows += 1
        self._attaches += attached
        self._overdrafts += self.costs_ns.total() > self.limit_pct / 100 * elapsed
        self._last_window_at = elapsed

    def gives_credit(self) -> bool:
        """A window that is tried until it succeeds must not be tried for ever."""
        return self._overdrafts < MOST_OVERDRAFTS

    def _least_gap_ns(self) -> int:
        doublings = min(self._attaches // ATTACHES_PER_DOUBLING, 32)
        return min(FIRST_GAP_NS << doublings, LONGEST_GAP_NS) if self._attaches else 0

    def _next_cost_ns(self) -> float:
        return statistics.median_high(self._recent) if self._recent else 0

    def affords_window(self, elapsed: int) -> bool:
        """It is paid for in advance, so the account stays within the limit all along."""
        allowed = HEADROOM * self.limit_pct / 100 * elapsed
        rested = elapsed - self._last_window_at >= self._least_gap_ns()
        return rested and self.costs_ns.total() + self._next_cost_ns() <= allowed

    def zero_bits(self, typical: float) -> int:
        """So few that each step that may start a window is affordable. Were there a choice, ranks
        would choose differently, and each would hold up the others."""
        gap_ns = max(self._next_cost_ns() / (self.limit_pct / 100), self._least_gap_ns())
        return min(math.ceil(math.log2(max(gap_ns / max(typical, 1), 1))), 62)
