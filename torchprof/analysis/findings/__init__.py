"""Advice: each check is a pure function of a profile without its warm-up."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torchprof.analysis.findings import (
    arithmetic,
    compiling,
    data_loading,
    feeding,
    formats,
    fusion,
    growth,
    hardware,
    memory,
    python,
    ranks,
    sequences,
    slow_function,
    uncompiled,
)
from torchprof.analysis.findings.context import FindingContext
from torchprof.analysis.findings.finding import Finding, NotCheckedError, Proposal
from torchprof.analysis.findings.plan import PlannedFix, judged
from torchprof.analysis.idle import Idle
from torchprof.analysis.unprofiled import TrueTime
from torchprof.analysis.warmup import without_warmup
from torchprof.data.snapshot import Snapshot

Check = Callable[[FindingContext], Finding | Proposal | None]

CHECKS: dict[str, Check] = {
    "data-loading": data_loading.data_loading,
    "recompile": compiling.recompile,
    "unfused-optimizer": python.unfused_optimizer,
    "slow-attention": fusion.slow_attention,
    "repeated-cast": formats.repeated_cast,
    "activation-peak": memory.activation_peak,
    "memory-growth": growth.memory_growth,
    "slow-function": slow_function.slow_function,
    "unused-autograd": memory.unused_autograd,
}
GPU_CHECKS: dict[str, Check] = {
    "host-sync": feeding.host_sync,
    "launch-bound": feeding.launch_bound,
    "pageable-copy": feeding.pageable_copy,
    "allocator-churn": feeding.allocator_churn,
    "no-tensor-cores": arithmetic.no_tensor_cores,
    "misaligned-shape": arithmetic.misaligned_shape,
    "unfused-pointwise": fusion.unfused_pointwise,
    "memory-format": formats.memory_format,
    "uncompiled": uncompiled.uncompiled,
}

SEQUENCE_CHECKS: dict[str, Check] = {
    "no-kv-cache": sequences.no_kv_cache,
    "padding": sequences.padding,
}
COMPILE_CHECKS: dict[str, Check] = {"graph-break": compiling.graph_break}
LAUNCH_CHECKS: dict[str, Check] = {"small-grid": hardware.small_grid}
COUNTER_CHECKS: dict[str, Check] = {"excess-traffic": hardware.excess_traffic}
RANK_CHECKS: dict[str, Check] = {
    "straggler": lambda context: ranks.straggler(context.snapshot),
    "exposed-communication": lambda context: ranks.exposed_communication(context.snapshot),
}


@dataclass(frozen=True)
class Review:
    """The results of all checks. Those about GPUs, ranks or sequences are omitted without any."""

    findings: list[Finding]  # the largest share first
    passed: list[str]
    not_checked: dict[str, str]  # with the reason
    plan: list[PlannedFix]
    true: TrueTime
    step_us: float  # the mean, as recorded
    true_step_us: float  # and without the profiler, which the shares are of
    peak_bytes: int
    whole_bytes: dict[str, int]  # by finding: what its bytes are a share of, if not that peak
    whole_us: dict[str, float]  # likewise for its time, if that is not of the mean step

    @property
    def idle(self) -> Idle | None:
        return self.true.typical_idle

    def share(self, finding: Finding) -> float:
        """The share of the step that it should save, or else may; or else of the peak."""
        time_us = finding.saves_us if finding.expected_us is None else finding.expected_us
        step_us = self.whole_us.get(finding.id, self.true_step_us)
        if time_us or not finding.saves_bytes:
            return (time_us or 0) / (step_us or 1)
        return (finding.saves_bytes or 0) / max(
            self.whole_bytes.get(finding.id, self.peak_bytes), 1
        )


def review(
    snapshot: Snapshot, *, as_is: bool = False, step_kind: str = "", true: TrueTime | None = None
) -> Review:
    """Unless the snapshot is to be taken `as_is`, its warm-up is left out."""
    context = FindingContext(snapshot if as_is else without_warmup(snapshot), true)
    times = (context.true, context.step_us, context.true_step_us)
    result = Review(
        [], [], {}, [], *times, context.peak_bytes, context.whole_bytes, context.whole_us
    )
    proposals = []
    checks = CHECKS | (GPU_CHECKS if context.on_gpu or not context.run.detail.gpu else {})
    if (snapshot.steps["positions"] > 0).any():
        checks |= SEQUENCE_CHECKS
    if snapshot.compiles:
        checks |= COMPILE_CHECKS
    if context.table["launch_sizes"].any():
        checks |= LAUNCH_CHECKS
    if context.on_gpu and context.run.detail.counters:
        checks |= COUNTER_CHECKS
    if max(context.run.world_size or 1, snapshot.processes) > 1:
        checks |= RANK_CHECKS
    for name, check in checks.items():
        try:
            if context.step_us <= 0 or len(context.table) <= context.snapshot.processes:
                raise NotCheckedError(
                    "no step was recorded" if snapshot.only_timed else "nothing ran"
                )
            if name in GPU_CHECKS:
                context.require("gpu")
            finding = check(context)
        except NotCheckedError as reason:
            result.not_checked[name] = str(reason)
            continue
        if finding is None:
            result.passed.append(name)
        else:
            proposals.append(finding if isinstance(finding, Proposal) else Proposal(finding, None))
    findings, result.plan[:] = judged(context.true.replay, proposals)
    for proposal in proposals:
        if proposal.change is not None:  # it saves of a typical step, as the plan does
            result.whole_us[proposal.finding.id] = context.true.step_us
    for one in findings:
        most_us = max(context.true_step_us, result.whole_us.get(one.id, 0))
        saves_us, expected_us = (
            time_us and min(time_us, most_us) for time_us in (one.saves_us, one.expected_us)
        )
        result.findings.append(
            replace(one, saves_us=saves_us, expected_us=expected_us, step_kind=step_kind or None)
        )
    result.findings.sort(key=result.share, reverse=True)
    return result
