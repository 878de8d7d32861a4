"""The report that `print(profile)` shows."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchprof.analysis import summary as summaries
from torchprof.analysis import warmup
from torchprof.analysis.busy import gpu_busy_pct
from torchprof.analysis.findings import Review, review
from torchprof.analysis.memory import OutOfMemory, gpu_capacity_bytes, held_by_kind, out_of_memory
from torchprof.analysis.module_tree import ModuleNode, module_tree
from torchprof.analysis.quality import assess
from torchprof.analysis.rows import Row, rows
from torchprof.data import units
from torchprof.data.snapshot import Place, Snapshot
from torchprof.data.table import CPU, device_name
from torchprof.views import advice, ranks, steps, text

MODULE_LINES = 8
TABLE_LINES = 4
SLOW_STEP_LINES = 2
UNEVEN_STEPS = 1.25
SMALLEST_SHARE = 0.01


def _without_unit_of(other: str, figure: str) -> str:
    return figure.removesuffix(f" {other.partition(' ')[2]}")


def _place(place: Place | OutOfMemory) -> str:
    names = ", ".join(name for name in (place.module, place.op) if name)
    phase = "" if place.phase == "other" else place.phase
    return f"{names} ({phase})" if names and phase else names or phase


@dataclass
class _Report:
    snapshot: Snapshot  # without its warm-up
    summary: summaries.Summary
    review: Review
    on_gpu: bool
    steps: int  # to divide by

    @property
    def unit(self) -> str:
        return ("GPU" if self.on_gpu else "CPU") + (
            ", per step" if self.summary.recorded_steps else ""
        )

    def time(self, microseconds: float | None) -> str:
        return units.duration(None if microseconds is None else microseconds / self.steps)

    def own_time(self, row: Row) -> float:
        return (row.gpu_time_us or 0.0) if self.on_gpu else row.cpu_time_us

    def title(self, warmup_us: float) -> Iterator[str]:
        run, summary = self.snapshot.run, self.summary
        counted = text.plural(summary.recorded_steps, "step")
        if summary.steps != summary.recorded_steps:
            counted = f"{summary.recorded_steps:,} of {text.plural(summary.steps, 'step')} recorded"
        if self.snapshot.warmup_steps:
            long = f", {units.duration(warmup_us)}," if warmup_us > 1e6 else ""
            counted += f" ({self.snapshot.warmup_steps} of warm-up{long} left out)"
        devices = [gpu.name for gpu in run.gpus] if self.on_gpu else []
        rank = [] if run.rank is None else [f"rank {run.rank}"]
        pieces = ["torchprof", run.name, *rank, ", ".join(dict.fromkeys(devices)) or "CPU"]
        yield text.wrapped("  ".join(pieces + [counted] * bool(summary.steps)))

    def headline(self) -> Iterator[str]:
        snapshot, summary = self.snapshot, self.summary
        pieces = [f"Wall {units.duration(summary.wall_time_us or None)}"]
        if percentiles := summaries.step_percentiles_us(snapshot):
            low, median, high = map(units.duration, percentiles)
            low, high = (_without_unit_of(median, figure) for figure in (low, high))
            pieces = [f"Step {median} (p10 {low}, p90 {high})"]
            if self.review.step_us > UNEVEN_STEPS * percentiles[1]:  # the tables below are means
                pieces = [f"Step {median} (mean {units.duration(self.review.step_us)})"]
        if (busy_pct := gpu_busy_pct(snapshot, summary, self.review.idle)) is not None:
            pieces.append(f"GPU busy {units.percent(busy_pct)}")
        if summary.peak_bytes:
            pieces.append(f"Peak {units.size(summary.peak_bytes)}")
            if capacity_bytes := gpu_capacity_bytes(snapshot):
                peak, capacity = units.size(summary.peak_bytes), units.size(capacity_bytes)
                pieces[-1] = f"Peak {_without_unit_of(capacity, peak)} of {capacity}"
        yield text.wrapped("   ".join(pieces))
        yield text.wrapped(advice.idle_sentence(self.review, bool(summary.recorded_steps)))
        counts = [(summary.op_calls, "operators"), (summary.kernels or None, "kernels")]
        pieces = [f"{units.count(n / self.steps)} {noun}" for n, noun in counts if n is not None]
        if summary.flops:
            pieces.append(units.metric(summary.flops / self.steps, "FLOP"))
        if summary.flops_utilization_pct is not None:
            pieces[-1] += (
                f" ({units.percent(summary.flops_utilization_pct)} of the GPU's peak rate)"
            )
        if pieces:
            yield text.wrapped(
                ("Per step: " if summary.recorded_steps else "In all: ") + ", ".join(pieces)
            )

    def phases(self) -> Iterator[str]:
        found = summaries.phases_with_time(self.snapshot)
        shown = list(found)
        if len(shown) > 1:
            body = [["CPU", *(self.time(found[phase].cpu_time_us) for phase in shown)]]
            if self.on_gpu:
                body.append(["GPU", *(self.time(found[phase].gpu_time_us) for phase in shown)])
            outside_us = summaries.outside_calls_us(self.snapshot)
            if outside_us > SMALLEST_SHARE * self.summary.wall_time_us:
                shown.append("outside")
                body[0].append(self.time(outside_us))
            yield text.columns(["Phase", *shown], body, min(text.width(), 8 + 11 * len(shown)))

    def regions(self) -> Iterator[str]:
        found = [row for row in rows(self.snapshot, "region") if row.region]
        found.sort(key=lambda row: (-(row.total_gpu_time_us or 0), -row.total_cpu_time_us))
        if found:
            yield text.columns(
                ["Region (with all inside)", "calls", "CPU", *["GPU"] * self.on_gpu],
                (
                    [
                        row.region or "",
                        units.count(row.calls / self.steps),
                        self.time(row.total_cpu_time_us),
                        *[self.time(row.total_gpu_time_us)] * self.on_gpu,
                    ]
                    for row in found[:TABLE_LINES]
                ),
                text.width(),
            )

    def modules(self) -> Iterator[str]:
        root = module_tree(self.snapshot, self.on_gpu)
        phases = [p for p in ("forward", "recompute", "backward") if root.time_us.get(p)]
        detail = self.snapshot.run.detail
        head = [f"Module ({self.unit})", *phases, "share"]
        body = []
        for label, node in _module_lines(root):
            cells = [label, *(self.time(node.time_us[phase]) for phase in phases)]
            cells.append(units.percent(100 * node.total_time_us / root.total_time_us))
            rate = node.flops_per_s if detail.gpu else None
            cells += [units.metric(rate)] * detail.flops
            cells += [units.size(node.bytes_at_peak)] * detail.memory
            body.append(cells)
        if body:
            head += ["FLOP/s"] * detail.flops + ["at peak"] * detail.memory
            yield text.columns(head, body, text.width())

    def costliest(self, key: str, title: str) -> Iterator[str]:
        every = rows(self.snapshot, key)
        total = sum(map(self.own_time, every))
        found = [row for row in every if getattr(row, key) and self.own_time(row)][:TABLE_LINES]
        rates = self.snapshot.run.detail.flops
        shares = rates and any(row.peak_flops_pct or row.peak_bandwidth_pct for row in found)
        body = []
        for row in found:
            cells = [
                text.short_kernel_name(row.kernel) if row.kernel else row.op or "",
                units.count(row.calls / self.steps),
                self.time(self.own_time(row)),
                units.percent(100 * self.own_time(row) / total),
            ]
            rate = units.metric(row.flops_per_s, "FLOP/s") if row.flops else units.UNKNOWN
            if not row.flops and row.bytes_moved:
                rate = units.metric(row.bytes_per_s, "B/s")
            nearest = max(row.peak_flops_pct or 0, row.peak_bandwidth_pct or 0)
            body.append(cells + [rate] * rates + [units.percent(nearest or None)] * shares)
        if body:
            head = [f"{title} ({self.unit})", "calls", "self", "share"]
            yield text.columns(head + ["rate"] * rates + ["limit"] * shares, body, text.width())

    def work(self) -> Iterator[str]:
        operators = list(self.costliest("op", "Operator"))
        yield from operators or self.costliest("kernel", "Kernel")
        kernel = next((row for row in rows(self.snapshot, "kernel") if row.kernel), None)
        if operators and kernel and self.summary.gpu_time_us:
            share = units.percent(100 * self.own_time(kernel) / self.summary.gpu_time_us)
            label = f"Costliest kernel, {share}: {text.short_kernel_name(kernel.kernel or '')}"
            yield text.fitted(label, text.width()).rstrip()

    def memory(self) -> Iterator[str]:
        snapshot, summary = self.snapshot, self.summary
        use = snapshot.total.memory.get(snapshot.main_device)
        if not use or not use.peak_bytes or not snapshot.run.detail.memory:
            return
        held = [
            f"{kind} {units.size(size)}"
            for kind, size in held_by_kind(snapshot).items()
            if size > SMALLEST_SHARE * use.peak_bytes
        ]
        where = _place(use.peak_place)
        if snapshot.processes > 1:
            yield text.wrapped(f"The ranks' peaks together hold {', '.join(held)}.")
            return
        yield text.wrapped(
            f"The peak on {device_name(snapshot.main_device)} holds {', '.join(held)}."
            + (f" It comes in {where}." if where else "")
            + (
                f" Reserved: {units.size(summary.reserved_bytes)}."
                if snapshot.main_device != CPU
                else ""
            )
        )

    def trust(self) -> Iterator[str]:
        quality = assess(self.snapshot)
        sentences = steps.sampling_sentences(self.snapshot)
        if quality.overhead_pct is not None and not sentences:
            cost = units.percent(quality.overhead_pct)
            sentences.append(
                f"Profiler cost {'under 0.1%' if cost == '0.0%' else f'about {cost}'}."
            )
        if self.on_gpu or quality.lost_records:
            lost = (
                text.plural(quality.lost_records, "record")
                if quality.lost_records
                else "No records"
            )
            sentences.append(f"{lost} lost.")
        if self.on_gpu:
            sentences.append(f"{units.percent(quality.attributed_pct)} of GPU time is attributed.")
        if (unknown := summaries.unknown_work_pct(self.snapshot)) is not None:
            sentences.append(f"{units.percent(unknown)} of it has no FLOP formula.")
        if sentences:
            yield text.wrapped(" ".join(sentences))
        yield text.wrapped(advice.not_checked(self.review))
        for note in quality.notes:
            yield text.wrapped(f"Note: {note}.", "      ")


def _module_lines(root: ModuleNode) -> list[tuple[str, ModuleNode]]:
    """The costliest modules, in the order of the tree. A module that only leads to one other
    shares its line."""

    def walk(node: ModuleNode, depth: int) -> Iterator[tuple[str, ModuleNode]]:
        for child in sorted(node.children.values(), key=lambda child: -child.total_time_us):
            label = child.name
            while len(child.children) == 1 and not child.calls and child.copies == 1:
                (child,) = child.children.values()
                label += f".{child.name}"
            yield "  " * depth + label + (f" (x{child.copies})" if child.copies > 1 else ""), child
            yield from walk(child, depth + 1)

    least = SMALLEST_SHARE * root.total_time_us
    lines = [line for line in walk(root, 0) if line[1].total_time_us > least]
    # The sort is stable and parents come first, so no child is kept without its parent.
    kept = sorted(range(len(lines)), key=lambda i: -lines[i][1].total_time_us)[:MODULE_LINES]
    return [lines[index] for index in sorted(kept)]


def render_out_of_memory(oom: OutOfMemory) -> str:
    where = _place(oom)
    held = ", ".join(f"{kind} {units.size(size)}" for kind, size in oom.bytes_by_kind.items())
    lines = [
        text.wrapped(
            f"Out of memory on {oom.device}: {units.size(oom.requested_bytes)} requested"
            + (f" in {where}." if where else ".")
            + f" Allocated: {units.size(oom.allocated_bytes)}"
            + (f" ({held})." if held else ".")
            + (
                ""
                if oom.reserved_bytes is None
                else f" Reserved: {units.size(oom.reserved_bytes)}."
            )
        )
    ]
    owners = [
        [
            _place(Place(owner.module, owner.op)) or units.UNKNOWN,
            owner.memory_kind,
            units.size(owner.bytes),
        ]
        for owner in oom.owners
    ]
    if owners:
        lines.append(text.columns(["Largest owners", "kind", "size"], owners, text.width()))
    return "\n".join(lines)


def render(snapshot: Snapshot) -> str:
    oom, warmup_us = out_of_memory(snapshot), warmup.warmup_us(snapshot)
    snapshot = warmup.without_warmup(snapshot)
    summary = summaries.summarize(snapshot)
    report = _Report(
        snapshot,
        summary,
        review(snapshot),
        bool(summary.gpu_time_us),
        max(summary.recorded_steps, 1),
    )
    sections = [
        list(report.title(warmup_us)),
        [render_out_of_memory(oom)] if oom else [],
        [*report.headline(), *map(text.wrapped, steps.sentences(snapshot, SLOW_STEP_LINES))],
        list(advice.findings(report.review)),
        list(report.phases()),
        [ranks.render(snapshot)],
        list(report.regions()),
        list(report.modules()),
        list(report.work()),
        [*report.memory(), *report.trust()],
    ]
    return "\n\n".join("\n".join(filter(None, lines)) for lines in sections if any(lines))
