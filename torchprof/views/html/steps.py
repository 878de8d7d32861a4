"""What scripts/view_steps.js shows: each step, the slow ones, and generation."""

from typing import Any

from torchprof import _core
from torchprof.analysis import summary as summaries
from torchprof.analysis.generation import generation
from torchprof.analysis.slow_steps import slow_steps, unrecorded_percentiles_us
from torchprof.data.snapshot import Snapshot

MAX_PREFILLS = 1_000


def _columns(whole: Snapshot) -> dict[str, list[Any]]:
    every, recorded = summaries.steps(whole), whole.steps["index"].tolist()

    def pauses(column: str) -> list[float | None]:
        known = dict(zip(recorded, (whole.steps[column] / 1e3).tolist(), strict=True))
        return [known.get(step.index) for step in every]

    return {
        "index": [step.index for step in every],
        "wall_us": [step.wall_time_us for step in every],
        "gpu_us": [step.gpu_time_us for step in every],
        "live_bytes": [step.live_bytes for step in every],
        "gc_us": pauses("gc_ns"),  # None for a step that was only timed
        "compile_us": pauses("compile_ns"),
    }


def _generation(whole: Snapshot) -> dict[str, Any] | None:
    found = generation(whole)
    if found is None:
        return None
    return {
        "prefills": found.prefills[-MAX_PREFILLS:],
        "prefill_count": len(found.prefills),
        "prefill_us": found.prefill_us,
        "decode_count": len(found.decodes),
        "token_us": found.token_us,
        "decodes": [
            (one.cache_length, round(one.time_us, 1))
            for one in found.decodes[-_core.MAX_STEPS :]
            if one.cache_length
        ],
        "complete": found.complete,
    }


def steps(whole: Snapshot, warm: Snapshot) -> dict[str, Any]:
    warmup = whole.steps["index"][: len(whole.steps) - len(warm.steps)]
    return {
        "steps": _columns(whole),
        "last_warmup_step": int(warmup[-1]) if len(warmup) else None,
        "step_percentiles_us": summaries.step_percentiles_us(warm),
        "unrecorded_percentiles_us": unrecorded_percentiles_us(warm),
        "sampling": whole.sampling,
        "slow_steps": slow_steps(whole),
        "generation": _generation(whole),
    }
