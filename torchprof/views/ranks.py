"""The collectives, and who waits for whom, in a few lines however many ranks there are."""

import textwrap
from collections.abc import Iterator

from torchprof.analysis.ranks import (
    Collective,
    Comparison,
    NoSharedStepsError,
    Rank,
    compare_ranks,
    late_rank,
)
from torchprof.data.snapshot import Snapshot
from torchprof.views import text

COLLECTIVE_LINES = 4
RANK_LINES = 4


def _label(one: Collective) -> str:
    groups = f" (x{one.groups:,})" if one.groups > 1 else ""
    return f"{one.name} {one.group}{groups}"


def _collectives(found: Comparison, width: int) -> str:
    head = [f"Collective ({'per step' if found.steps else 'in all'})", "calls", "input"]
    head += ["waiting", "transfer", "exposed"] if found.matched else ["time", "exposed"]
    body = []
    for one in found.collectives[:COLLECTIVE_LINES]:
        times = [one.time_us, one.exposed_us]
        if found.matched:
            times = [one.waiting_us, one.transfer_us, one.exposed_transfer_us]
        body.append(
            [_label(one), text.count(one.calls), text.size(one.bytes), *map(text.duration, times)]
        )
    if (more := len(found.collectives) - COLLECTIVE_LINES) > 0:
        body.append([f"and {more:,} more"])
    return text.columns(head, body, width)


def _shown(ranks: list[Rank]) -> list[tuple[str, Rank]]:
    if len(ranks) <= RANK_LINES:
        return [("", rank) for rank in ranks]
    middle = ranks[len(ranks) // 2]
    return [("slowest", ranks[0]), ("next", ranks[1]), ("median", middle), ("fastest", ranks[-1])]


def _ranks(found: Comparison, width: int) -> str:
    shown = _shown(found.ranks)
    unmatched = any(rank.unmatched_us for _, rank in shown)
    steps = f", {found.steps:,} step{'s' * (found.steps > 1)}" if found.steps else ""
    head = [f"Rank (of {len(found.ranks):,}{steps})", "working", "waiting", "transfer"]
    body = []
    for place, rank in shown:
        times = [rank.working_us, rank.waiting_us, rank.transfer_us]
        times += [rank.unmatched_us] * unmatched
        label = f"{text.UNKNOWN if rank.rank is None else rank.rank} {place}"
        body.append([label, *map(text.duration, times), text.percent(rank.last_pct)])
    return text.columns([*head, *["unmatched"] * unmatched, "last in"], body, width)


def _verdicts(found: Comparison) -> Iterator[str]:
    if late := late_rank(found):
        yield f"Rank {late.rank} is late, most of all in the phase {found.late_phase}."
    else:
        yield "No single rank is usually late."
    if step := found.held_up_step:
        yield (
            f"Step {step.index} waited for rank {step.rank}, which worked "
            f"{text.duration(step.working_us)} instead of {text.duration(step.usual_us)}."
        )
    exposed, whole = map(text.duration, (found.ranks[0].transfer_us, found.step_us))
    yield f"Exposed transfer takes {exposed} of the slowest rank's {whole}."


def render(snapshot: Snapshot, width: int) -> str:
    """Of a snapshot without its warm-up. Empty without collectives."""
    try:
        found = compare_ranks(snapshot)
    except NoSharedStepsError as error:
        return textwrap.fill(f"The ranks cannot be compared: {error}.", width)
    if found is None or not found.collectives:
        return ""
    if not found.matched:
        return _collectives(found, width)
    verdict = "\n".join(textwrap.fill(sentence, width) for sentence in _verdicts(found))
    return f"{_collectives(found, width)}\n\n{_ranks(found, width)}\n{verdict}"
