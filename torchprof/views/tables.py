"""Text tables in the manner of other tools: torch.profiler's, and HolisticTraceAnalysis's."""

from torchprof.analysis.averages import KeyAverage
from torchprof.analysis.gpu_breakdown import GpuBreakdown
from torchprof.data import units
from torchprof.views import text

NAME_WIDTH = 56
BREAKDOWN_KERNELS = 10
SORT_KEYS = (
    "count",
    "flops",
    *(
        f"{own}{device}_{figure}"
        for figure in ("time_total", "memory_usage")
        for device in ("cpu", "device", "cuda")
        for own in ("", "self_")
    ),
)


class KeyAverages(list[KeyAverage]):
    """What `key_averages()` returns: a list that can print itself."""

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """Costliest first, unless `sort_by` names a figure. A negative limit shows every row."""
        if sort_by is not None and sort_by not in SORT_KEYS:
            raise ValueError(f"cannot sort by {sort_by!r}; use one of {', '.join(SORT_KEYS)}")
        cpu = sum(item.self_cpu_time_total for item in self)
        gpu = sum(item.self_device_time_total for item in self)
        key = sort_by or ("self_device_time_total" if gpu else "self_cpu_time_total")
        items = sorted(self, key=lambda item: -(getattr(item, key) or 0))
        items = items if row_limit < 0 else items[:row_limit]

        def share(part: float, total: float) -> str:
            return units.percent(100 * part / total if total else None)

        table = {
            "Name": [item.key for item in items],
            "Self CPU %": [share(item.self_cpu_time_total, cpu) for item in items],
            "Self CPU": [units.duration(item.self_cpu_time_total) for item in items],
            "CPU total": [units.duration(item.cpu_time_total) for item in items],
        }
        if gpu:
            table["Self GPU %"] = [share(item.self_device_time_total, gpu) for item in items]
            table["Self GPU"] = [units.duration(item.self_device_time_total) for item in items]
            table["GPU total"] = [units.duration(item.device_time_total) for item in items]
        if any(item.cpu_memory_usage for item in self):
            table["CPU allocated"] = [units.size(item.cpu_memory_usage) for item in items]
        if any(item.device_memory_usage for item in self):
            table["GPU allocated"] = [units.size(item.device_memory_usage) for item in items]
        if any(item.flops for item in self):
            table["FLOPs"] = [units.metric(item.flops) for item in items]
        table["Calls"] = [units.count(item.count) for item in items]
        if any(item.input_shapes for item in self):
            table["Input shapes"] = [str(item.input_shapes)[:80] for item in items]
        figures = sum(2 + max(map(len, [title, *table[title]])) for title in list(table)[1:])
        lines = [
            text.columns(list(table), zip(*table.values(), strict=True), NAME_WIDTH + figures),
            f"Self CPU time total: {units.duration(cpu)}",
        ]
        return "\n".join(lines + [f"Self GPU time total: {units.duration(gpu)}"] * bool(gpu))

    def __str__(self) -> str:
        return self.table()


def _timed_row(name: str, microseconds: float, total: float) -> list[str]:
    return [name, f"{microseconds:.3f}", f"{100 * microseconds / total if total else 0:.2f}"]


def temporal_breakdown(breakdown: GpuBreakdown) -> str:
    times = {
        "idle_time": breakdown.idle_us,
        "compute_time": breakdown.compute_us,
        "non_compute_time": breakdown.non_compute_us,
        "kernel_time": breakdown.span_us,
    }
    body = [_timed_row(name, time, breakdown.span_us) for name, time in times.items()]
    return text.columns(["", "us", "% of kernel_time"], body, 56)


def kernel_breakdown(breakdown: GpuBreakdown) -> str:
    by_type = breakdown.time_by_type_us
    types = [_timed_row(name, time, sum(by_type.values())) for name, time in by_type.items()]
    total = sum(kernel.time_us for kernel in breakdown.kernels)
    kernels = [
        [*_timed_row(kernel.name, kernel.time_us, total), kernel.type, units.count(kernel.calls)]
        for kernel in breakdown.kernels[:BREAKDOWN_KERNELS]
    ]
    if rest := breakdown.kernels[BREAKDOWN_KERNELS:]:
        others = _timed_row("others", sum(kernel.time_us for kernel in rest), total)
        kernels.append([*others, "", units.count(sum(kernel.calls for kernel in rest))])
    return "\n\n".join(
        [
            text.columns(["kernel_type", "us", "%"], types, 56),
            text.columns(["name", "sum (us)", "%", "kernel_type", "calls"], kernels, 120),
        ]
    )
