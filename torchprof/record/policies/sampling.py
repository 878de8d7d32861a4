"""Records a window of a few whole steps now and then, within a share of the time in steps."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from torchprof import _core
from torchprof.data import sampling
from torchprof.data.slow_steps import SLOW_STEP
from torchprof.data.snapshot import Detail, Snapshot
from torchprof.record.engine import ENGINE
from torchprof.record.policies import aiming
from torchprof.record.policies import budget as budgets
from torchprof.record.policies.account import Account
from torchprof.record.policies.allocator_cost import AllocatorCost
from torchprof.record.policies.policy import NO_KIND, Boundary, Policy
from torchprof.record.policies.window import (
    Window,
    only_requests,
    only_slow_steps,
    without_requests,
)
from torchprof.record.problems import warn_once
from torchprof.record.recorder import Mode
from torchprof.record.sources.gpu import STAYS_LOADED, Gpu
from torchprof.record.sources.gpu_sharing import torch_profiler_is_running

FIRST_ZERO_BITS, NEVER = 2, -1
ALL_REQUESTS = -1  # are recorded in a window of a loop's steps, to keep their work out of those
WARMUP_STEPS = range(3, 32)  # a kind's first window comes among these, once its steps are even
WARMUP_RATIO = 2  # steps that were this much slower than they are now were warm-up
EARLY_STEPS = BASELINE_STEPS = 64
KINDS_ON_CREDIT = 8  # that get their first window whatever it costs
MOST_AIMED_WINDOWS = 8
REVIEW_NS = 2 * 10**9
PATIENCE_NS = 600 * 10**9  # before a running job is told that nothing is being recorded
# A window waits this long for the GPU, or as long as so many steps take.
WAIT_S, WAIT_STEPS = 1.0, 50
UNMET = "max_overhead_pct cannot be met"


class _Target(NamedTuple):
    """A slow step that is foreseen."""

    kind: int
    number: int  # among its kind
    period: int


class Sampling(Policy):
    def __init__(self, limit_pct: float) -> None:
        super().__init__(limit_pct)
        self.limit_pct = float(limit_pct)
        self.budget = budgets.Budget(self.limit_pct)
        self._allocator = AllocatorCost()
        self._account = Account(self.budget, self._allocator)
        self._window: Window | None = None
        self._notes: dict[str, None] = {}
        self._obstacle: str | None = None
        self._failed = self._refused_memory = False
        self._periods: list[int] = []  # of the slow steps that windows were aimed at
        self._first_step: int | None = None

    def _begin_anew(self, count: int) -> None:
        self._tracker.zero_bits, self._tracker.wake_at = FIRST_ZERO_BITS, 0
        self._unrecorded_from = count
        self._on_credit = True  # the next window, so that a short run has figures too
        self._windows_kept = 0
        self._kinds_kept: set[int] = set()
        self._kinds_missed: set[int] = set()  # a window for one recorded only other kinds
        self._early_ns: float | None = None  # the windows' typical step, while all may be warm-up
        self._early_kind = NO_KIND
        self._retaken = self._saw_warmup = False
        self._target: _Target | None = None

    def start(self) -> Mode:
        self._tracker, self._window = self.session.tracker, None
        self._now = self._tracker.now
        if self._first_step is None:
            self._first_step = self._tracker.count
            self._begin_anew(self._first_step)
        self._account.count_from(self._tracker.count)
        self.session.in_windows, self._tracker.requests_to_record = True, 0
        return Mode.OFF

    def decide(self, boundary: Boundary) -> Mode | None:
        if boundary.discarded:
            return self._rewind()
        if self._failed:
            return None
        window = self._window
        if window is None:
            return self._consider(boundary)
        if window.of_requests:
            return self._continue_requests(window, boundary)
        if boundary.loop < 0:
            return self._close_if_loop_ended(window)
        return self._continue(window, boundary)

    def on_fault(self, error: Exception) -> None:
        self._failed, self._window = True, None
        self._tracker.zero_bits, self._tracker.wake_on_kinds = NEVER, 0
        self._note(f"sampling stopped after a fault, and steps are only timed: {error!r}")
        try:
            self.session.abandon()
        except Exception as further:
            warn_once(f"a window did not close: {further!r}")

    def _note(self, note: str) -> None:
        self._notes[note] = None
        warn_once(note)

    # Between windows

    def _unrecorded(self) -> int:
        """How many steps have ended since the last window."""
        return self._tracker.count - self._unrecorded_from

    def _baseline(self, kind: int) -> list[int]:
        return self._tracker.lengths(kind, max(1, min(self._unrecorded(), BASELINE_STEPS)))

    def _consider(self, boundary: Boundary) -> Mode | None:
        began, kind = self._now(), boundary.ended
        if kind != NO_KIND and began >= self._tracker.wake_at:
            self._review(kind)
            self._aim(kind if boundary.loop >= 0 else NO_KIND)
        if boundary.begins not in (NO_KIND, kind):
            # A kind that came before, and was gone too soon for a window, gets one as it begins.
            kind = boundary.begins
            wanted = self._lacks_window(kind) and self._tracker.steps_of(kind) > 0
            wanted = wanted or (self._comes_alone(kind) and self._is_due(kind))
        else:
            # A request, or a kind that a window has missed, gets one as its next one begins.
            is_hard_to_meet = boundary.loop < 0 or kind in self._kinds_missed
            can_wait = self._comes_alone(kind) or (is_hard_to_meet and self._lacks_window(kind))
            wanted = kind != NO_KIND and not can_wait and self._is_due(kind)
        if wanted:
            self._obstacle = ENGINE.obstacle()
            if not self._obstacle and torch_profiler_is_running():
                self._obstacle = "a torch.profiler recording"
        self.budget.costs_ns["timing steps"] += self._now() - began
        return self._open(kind, boundary.loop < 0) if wanted and not self._obstacle else None

    def _review(self, kind: int) -> None:
        """Often at first, when step times change most."""
        self._tracker.wake_at = self._now() + min(self.session.elapsed_ns() // 4, REVIEW_NS)
        if self._on_credit or self._unrecorded() < budgets.FEWEST_STEPS:
            return
        typical = budgets.typical_ns(self._baseline(kind))
        self._saw_warmup = self._was_warmup(kind, typical)
        if self._saw_warmup and not self._retaken:
            self._on_credit = self._retaken = True
        bits = FIRST_ZERO_BITS if self._on_credit else self.budget.zero_bits(typical)
        self._tracker.zero_bits = bits

    def _aim(self, kind: int) -> None:
        if kind == NO_KIND or self._on_credit or len(self._periods) >= MOST_AIMED_WINDOWS:
            return
        # A window's first step is left out, so it opens one step ahead.
        earliest, target = self._tracker.steps_of(kind) + 1, self._target
        if target is None or target.kind == kind:
            slow = self.session.light.native.slow_steps(kind)
            found = aiming.foresee(slow, earliest, self._periods)
            self._target = _Target(kind, *found) if found else None

    def _steps_until_target(self, kind: int) -> int | None:
        """Until its window must open. Steps of other kinds may come between, so it asks again."""
        if self._target is None or self._target.kind != kind:
            return None
        steps = (self._target.number - 1 - self._tracker.steps_of(kind)) % self._target.period
        self._tracker.wake_at_count = self._tracker.count + (steps or self._target.period)
        return steps

    def _lacks_window(self, kind: int) -> bool:
        return not self._on_credit and bool(self._tracker.wake_on_kinds >> kind & 1)

    def _comes_alone(self, kind: int) -> bool:
        return kind in self._kinds_missed and self._tracker.comes_alone(kind)

    def _is_due(self, kind: int) -> bool:
        steps = min(self._unrecorded(), self._tracker.steps_of(kind))
        if steps < WARMUP_STEPS.start:
            return False
        if not self._lacks_window(kind):
            until = self._steps_until_target(kind)
            saves_up = until is not None and until < 2 << max(self._tracker.zero_bits, 0)
            if until != 0 and (saves_up or not self._tracker.may_start()):
                return False
            if not self._on_credit:
                self._account.charge(self.session)
                return self.budget.affords_window(self.session.working_ns())
        last = self._tracker.lengths(kind, 2)
        return max(last) <= SLOW_STEP * min(last) or steps >= WARMUP_STEPS.stop

    # In a window

    def _wait_for_gpu(self) -> int:
        """For how long. The GPU works meanwhile, so this in itself costs the program nothing."""
        began = self._now()
        if not ENGINE.obstacle() and not self.session.patience.wait(ENGINE.wait):
            self.budget.costs_ns["stopping"] += self._now() - began
            self._note(f"{UNMET}: the GPU never becomes idle, as with receives posted across steps")
            return 0
        return self._now() - began

    def _open(self, kind: int, of_requests: bool) -> Mode:
        if ENGINE.running():
            self._note(f"{UNMET}: another recording is open, or regions are in use")
        walls = self._baseline(kind)
        if self._on_credit:  # the earlier ones are warm-up
            walls = walls[-max(2, len(walls) // 4) :]
        typical = budgets.typical_ns(walls)
        self.session.patience.limit_s = max(WAIT_S, WAIT_STEPS * typical / 1e9)
        # What the GPU is behind by belongs to the steps since the last wait.
        typical += self._wait_for_gpu() / max(1, self._unrecorded())
        began = self._now()
        self._account.charge(self.session)  # at the allocator's price so far
        affordable = self._allocator.affordable(self._tracker.count, typical, self.budget.limit_pct)
        self._window = Window(kind, typical, affordable, began, of_requests=of_requests)
        if self._target and self._steps_until_target(kind) == 0 and kind in self._kinds_kept:
            self._window.period, self._target = self._target.period, None
            self._periods.append(self._window.period)
        self._tracker.wake_at, self._tracker.wake_on_kinds = 0, 0 if of_requests else -1
        self._tracker.requests_to_record = (
            budgets.window_steps(typical) if of_requests else ALL_REQUESTS
        )
        return Mode.RECORD if of_requests else Mode.WARM_UP

    def detail(self, wanted: Detail) -> Detail:
        has_memory = wanted.memory and bool(self._window and self._window.has_memory)
        return msgspec.structs.replace(wanted, memory=has_memory)

    def _continue(self, window: Window, boundary: Boundary) -> Mode | None:
        other_kind = boundary.begins not in (NO_KIND, window.kind)
        if boundary.ended != NO_KIND:
            window.walls += self._tracker.lengths(boundary.ended, 1)
            window.kinds.append(boundary.ended)
            window.last_boundary = self._now()
            other_kind |= boundary.ended != window.kind and len(window.walls) > 1
        elif not (other_kind and window.walls):
            return None
        if self.session.mode is Mode.RECORD:
            enough = other_kind or len(window.walls) > budgets.window_steps(window.typical_ns)
            enough &= len(window.walls) > 1
            return self._close(window, keep=True) if enough and not ENGINE.obstacle() else None
        window.walls[0] += self._wait_for_gpu()  # or the next step would wait for its work
        window.keeps_first_step |= other_kind and window.kind not in self._kinds_kept
        window.keeps_first_step |= self._comes_alone(window.kind)
        if window.keeps_first_step:
            return self._close(window, keep=True)
        window.began = self._now()
        return Mode.RECORD

    def _continue_requests(self, window: Window, boundary: Boundary) -> Mode | None:
        tracker = self._tracker
        if boundary.ended == window.kind:
            window.walls += tracker.lengths(window.kind, 1)
        window.last_boundary = self._now()
        window.other_ends += boundary.loop >= 0
        if window.other_ends > budgets.FEWEST_STEPS:  # a loop is paying for the wait
            tracker.requests_to_record = 0
        done = not tracker.requests_to_record and not tracker.recorded_requests_open
        return self._close(window, keep=True) if done and not ENGINE.obstacle() else None

    def _close_if_loop_ended(self, window: Window) -> Mode | None:
        """As when a server warms its model up, and from then on only has requests."""
        window.other_ends += 1
        late = self._now() - window.last_boundary > budgets.SPIKE * window.typical_ns
        ended = late and window.other_ends > budgets.FEWEST_STEPS and not ENGINE.obstacle()
        return self._close(window, keep=False) if ended else None

    def _close(self, window: Window, keep: bool) -> Mode:
        window.gpu_wait_ns, window.began, window.keep = self._wait_for_gpu(), self._now(), keep
        return Mode.OFF

    def switched(self, cycle: Snapshot | None, was: Mode) -> bool:
        window, now = self._window, self._now()
        if window is None:
            return False
        if self.session.mode is not Mode.OFF:
            window.costs_ns["starting"] += now - window.began
            window.attached, window.last_boundary = ENGINE.source(Gpu).attached, now
            return False
        self._window = None
        costs = window.costs_ns | {"stopping": now - window.began}
        costs["slower steps"] = window.slowdown_ns(cycle)
        if cycle and window.of_requests:
            cycle = only_requests(cycle, self._named_kinds())
        elif cycle:
            cycle = without_requests(cycle, self._named_kinds())
        if window.period:
            if cycle and window.keep and self._windows_kept:
                self.session.cycles.add(only_slow_steps(cycle))
        elif cycle and window.keep and (cycle.total.steps or window.keeps_first_step):
            self._keep(cycle, window)
        self._unrecorded_from = self._tracker.count
        costs["adding up"] = self._now() - now
        self.budget.add_window(costs, self.session.working_ns(), window.attached)
        self._on_credit &= self.budget.gives_credit()
        if not self._on_credit:
            self._tracker.zero_bits = self.budget.zero_bits(window.typical_ns)
        lacking = len(self._kinds_kept) < KINDS_ON_CREDIT and not self._on_credit
        lacking &= self.budget.gives_credit()
        self._tracker.wake_on_kinds = ~sum(1 << kind for kind in self._kinds_kept) * lacking
        return False  # it is added above, so that the time for that is in the account

    def _named_kinds(self) -> dict[str, int]:
        names = self._tracker.totals()[0]
        return {name: kind for kind, name in enumerate(names, len(_core.STEP_KINDS))}

    def _keep(self, cycle: Snapshot, window: Window) -> None:
        if len(window.walls) > 1:
            typical_ns = min(window.typical_ns, statistics.median(window.walls[1:]))
            if self._was_warmup(window.kind, typical_ns):
                self._forget()
            if not self._windows_kept:
                self._early_kind, self._early_ns = window.kind, typical_ns
            elif window.kind == self._early_kind:
                early = self._tracker.steps_of(window.kind) <= EARLY_STEPS
                self._early_ns = min(typical_ns, self._early_ns or typical_ns) if early else None
            self._saw_warmup = not self._windows_kept and bool(cycle.steps["compile_ns"].any())
        self._allocator.learn(cycle)
        if self._refused_memory and cycle.run.detail.memory:
            self._forget()  # or their sum would have no memory
        self._refused_memory = self._refuses_memory(window)
        self.session.keep(cycle)
        self._windows_kept += 1
        if window.of_requests:
            self._kinds_kept |= {self._named_kinds()[part.kind] for part in cycle.parts}
        elif window.kind in {*window.kinds[not window.keeps_first_step :], *self._kinds_missed}:
            self._kinds_kept.add(window.kind)
        else:
            self._kinds_missed.add(window.kind)
        self._on_credit = False
        for note in cycle.notes:
            if note.startswith(STAYS_LOADED):
                warn_once(f"{UNMET}: {note}")

    def _refuses_memory(self, window: Window | None) -> bool:
        return bool(window and not window.has_memory and self.session.settings.detail.memory)

    def _was_warmup(self, kind: int, typical_ns: float) -> bool:
        """Whether that goes for all the windows so far, now that steps take this long."""
        faster = kind == self._early_kind and (self._early_ns or 0) > WARMUP_RATIO * typical_ns
        return self._saw_warmup or faster

    def _forget(self) -> None:
        self._early_ns = None
        if self._windows_kept:
            self.session.cycles.sum, self._windows_kept, self._kinds_kept = None, 0, set()

    def _rewind(self) -> Mode | None:
        """The steps so far were not the program's own. What they cost stays in the account."""
        self._account.charge(self.session)
        self._forget()
        self._begin_anew(self._tracker.count - 1)  # the first true step has just ended
        self._tracker.wake_on_kinds = 0
        self._account.count_from(self._tracker.count)
        return self._close(self._window, keep=False) if self._window else None

    def on_oom(self) -> None:
        if self._window:
            self._window.keeps_first_step = True

    def on_save(self, cpu_ns: int) -> None:
        self._account.saving_ns += cpu_ns

    def shows_open_recording(self) -> bool:
        """If it has a whole step and there is nothing else to show, or if memory ran out in it."""
        window = self._window
        only_one = window and len(window.walls) > 1 and not self._windows_kept
        return bool(window and (window.keeps_first_step or only_one))

    def before_stop(self) -> None:
        """An open window has what ran after its last step too, which few steps would not dilute."""
        self._account.charge(self.session)
        if window := self._window:
            only_one = self.session.mode is Mode.RECORD and not self._windows_kept
            self._close(window, keep=window.keeps_first_step or only_one)

    def after_stop(self) -> None:
        for problem in self._problems():
            warn_once(problem)

    # What it says of itself

    def _why_nothing(self) -> str:
        if self._tracker.count == self._first_step:
            return (
                f"{UNMET} without steps, and nothing was recorded: call step(), or leave the "
                "option out"
            )
        if self._obstacle:
            return f"nothing was recorded: steps ended inside {self._obstacle}"
        if not self.budget.gives_credit():
            return "nothing was recorded: no window held a whole step"
        return (
            "nothing was recorded: max_overhead_pct waits until steps take even times, and "
            "this run had too few; record it without the option"
        )

    def _problems(self) -> Iterator[str]:
        if self.session.running():
            self._account.charge(self.session)
        if not self._windows_kept and not self._failed and not self.shows_open_recording():
            yield self._why_nothing()
        elif reason := self._account.why_overdrawn(self.session.working_ns()):
            yield f"{UNMET}: {reason}"

    def describe(self, snapshot: Snapshot) -> Snapshot:
        notes = [*snapshot.notes, *self._notes, *self._problems()]
        budget, elapsed = self.budget, self.session.elapsed_ns()
        if self._refused_memory or self._refuses_memory(self._window):
            notes.append(self._allocator.refusal())
        if self._saw_warmup:
            notes.append("the recorded steps fell in the warm-up, and later ones are faster")
        if self.session.running() and not snapshot.total.steps and elapsed > PATIENCE_NS:
            warn_once(self._why_nothing())
        account = sampling.Sampling(
            budget.limit_pct, self.session.working_ns(), budget.windows, dict(budget.costs_ns)
        )
        return replace(snapshot, sampling=account, notes=tuple(dict.fromkeys(notes)))
