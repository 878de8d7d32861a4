"""The check on what torch.compile would fuse across a whole model.

Between two products, convolutions or attentions, an eager model runs a series of kernels that each
pass over memory: norms, rotary embeddings, casts, residuals, the loss. Compiled, such a series
takes little longer than its longest kernel.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from torchprof.analysis.compiled import REGION
from torchprof.analysis.findings.arithmetic import misaligned_shape
from torchprof.analysis.findings.context import FindingContext, Mask
from torchprof.analysis.findings.finding import Finding, NotCheckedError, Proposal
from torchprof.analysis.kernels import op_type
from torchprof.analysis.replay import Change, Replay
from torchprof.analysis.segments import nearest
from torchprof.data.table import PHASES, Kind
from torchprof.data.units import count, duration

SMALLEST_GAIN = 0.1  # of the step, since compiling has its price in time and trouble
FEWEST_KERNELS = 20
# What compiling transformers left of the time of a series' shorter kernels, and of the host's.
OTHER_KERNELS, HOST_TIME = 0.08, 0.55
_UNFUSED = ("matmul", "convolution", "flash_attention", "communication", "other")
_MODEL_PHASES = [PHASES.index(phase) for phase in ("forward", "backward", "recompute")]


def in_model(replay: Replay) -> Mask:
    """The events of forward and backward, but for waits."""
    return np.isin(replay.events["phase"], _MODEL_PHASES) & ~replay.stalls("wait")


def _fusable(replay: Replay, strings: list[str]) -> Mask:
    events = replay.events
    kernels = np.flatnonzero((events["kind"] == Kind.KERNEL) & (replay.gpu_ns > 0))
    names = events["name"].astype(np.int64)
    ops = np.append(names, 0)[nearest(replay.callers, events["kind"] == Kind.OP)]
    pairs, inverse = np.unique(ops[kernels] << 32 | names[kernels], return_inverse=True)
    types = [op_type(strings[pair >> 32], strings[pair & 0xFFFFFFFF]) for pair in pairs.tolist()]
    fusable = np.zeros(len(events), bool)
    fusable[kernels] = ~np.isin(types, _UNFUSED)[inverse]
    compiled = nearest(replay.callers, replay.matching(f"^({REGION}|CompiledFunction)")) >= 0
    replayed = np.append(replay.graph_launches, False)[replay.callers]
    fusable &= in_model(replay) & ~compiled & ~replayed
    return fusable


def _fused(replay: Replay, fusable: Mask) -> Change:
    events = replay.events
    kernels = np.flatnonzero((events["kind"] == Kind.KERNEL) & (replay.gpu_ns > 0))
    kernels = kernels[np.lexsort((events["start"][kernels], events["track"][kernels]))]
    series = np.cumsum(~fusable[kernels])[fusable[kernels]]
    kernels = kernels[fusable[kernels]]
    by_length = np.lexsort((replay.gpu_ns[kernels], series))
    longest = kernels[by_length[np.diff(series[by_length], append=-1) != 0]]
    others = fusable.copy()
    others[longest] = False
    host = np.where(in_model(replay), HOST_TIME, 1.0)
    return Change(host, np.where(others, OTHER_KERNELS, 1.0), np.where(others, 0.0, 1.0))


def uncompiled(context: FindingContext) -> Proposal | None:
    context.require("ops")
    replay = context.require_replay()
    if context.named(f"^{REGION}", Kind.OP).any():
        return None
    fusable = _fusable(replay, list(context.strings))
    kernels = int(fusable.sum()) / len(replay.recorded_ns)
    if kernels < FEWEST_KERNELS:
        return None
    change = _fused(replay, fusable)
    fused_us = replay.per_step_us(float((replay.gpu_ns * (1 - change.gpu)).sum()))
    if max(fused_us, replay.step_us() - replay.step_us(change)) < SMALLEST_GAIN * replay.step_us():
        return None
    spent_us = replay.per_step_us(replay.gpu_ns[fusable].sum())
    trains = bool(context.in_phase("backward").any())
    finding = Finding(
        id="uncompiled",
        where=context.outermost(context.time_ns),
        message=f"{count(round(kernels))} kernels {context.each_step}, such as norms, casts and "
        f"{'the loss' if trains else 'activations'}, take {duration(spent_us)} passing over memory "
        f"between the matrix work. Fused, they would take about {duration(spent_us - fused_us)}.",
        fix=f"Try model = torch.compile(model){', with the loss inside it' * trains}.",
    )
    ceiling_us = spent_us + context.idle_us
    with suppress(NotCheckedError):  # Inductor pads the operands of a misaligned product
        if (padding := misaligned_shape(context)) and padding.change:
            change = change.plus(padding.change)
            ceiling_us += padding.finding.saves_us or 0
    finding = replace(finding, saves_us=ceiling_us)
    return Proposal(finding, change, includes=("unfused-pointwise", "misaligned-shape"))
