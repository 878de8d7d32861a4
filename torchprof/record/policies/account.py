"""Charges sampling's budget with what goes on between its windows."""

from typing import TYPE_CHECKING

from torchprof import _core
from torchprof.record.engine import ENGINE
from torchprof.record.policies.allocator_cost import AllocatorCost
from torchprof.record.policies.budget import Budget
from torchprof.record.run import cpu_cores
from torchprof.record.sources.gpu import Gpu

if TYPE_CHECKING:
    from torchprof.record.session import Session

# Allowances for getting into the hooks and reading their arguments, which nothing times.
NS_PER_STEP, NS_PER_EVENT, NS_PER_INNER_CALL = 4000, 1200, 150
MOST_SHARING_CORES = 4


class Account:
    def __init__(self, budget: Budget, allocator: AllocatorCost) -> None:
        self.saving_ns = 0  # the CPU time of the thread that saves
        self._budget, self._allocator = budget, allocator
        self._allowances_ns = self._steps = self._inner_calls = 0
        self._cores = min(cpu_cores(), MOST_SHARING_CORES)

    def count_from(self, step: int) -> None:
        self._steps, self._inner_calls = step, _core.inner_module_calls()
        self._allocator.count_from(step)

    def charge(self, session: "Session") -> None:
        tracker, inner_calls = session.tracker, _core.inner_module_calls()
        count, events, tracker.events_seen = tracker.count, tracker.events_seen, 0
        steps = max(0, count - self._steps)
        calls = inner_calls - self._inner_calls
        costs_ns = {
            "timing steps": NS_PER_STEP * steps + NS_PER_EVENT * events + NS_PER_INNER_CALL * calls,
            "allocator": self._allocator.ns_a_step() * steps,
        }
        self._budget.costs_ns.update(costs_ns)
        self._allowances_ns += sum(costs_ns.values())
        self._steps, self._inner_calls = count, inner_calls
        self._charge_other_threads(session)

    def _charge_other_threads(self, session: "Session") -> None:
        """What they do while the program idles holds nothing up. On the CPU, all of an operator's
        threads wait for the one that gave way to them; on a GPU, the cores share their time."""
        light, costs = session.light, self._budget.costs_ns
        share = session.working_ns() / max(session.elapsed_ns(), 1)
        cores = self._cores if ENGINE.source(Gpu).ready else 1
        threads_ns = light.both_threads_ns() / cores
        costs["watching"] = light.native.steps_cost_ns + round(share * threads_ns)
        costs["saving"] = round(share * self.saving_ns)

    def why_overdrawn(self, working_ns: int) -> str | None:
        costs, allowed = self._budget.costs_ns, self._budget.limit_pct / 100 * working_ns
        if costs.total() <= allowed:
            return None
        if self._allowances_ns + costs["watching"] + costs["saving"] > allowed:
            return "what each step costs, with saving, is more than that"
        return "the run is too short to pay for its windows"
