"""The figures by operator and region, in the shape that torch.profiler's users know."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchprof.analysis.rows import key_reader
from torchprof.data import table as tables
from torchprof.data.snapshot import Snapshot
from torchprof.data.table import CPU, whole


@dataclass(frozen=True)
class KeyAverage:
    """Times are microseconds. Memory is bytes allocated, whether or not they were freed again."""

    key: str
    count: int
    input_shapes: list[Any] | str
    flops: int | None
    cpu_time_total: float
    self_cpu_time_total: float
    device_time_total: float
    self_device_time_total: float
    cpu_memory_usage: int
    self_cpu_memory_usage: int
    device_memory_usage: int
    self_device_memory_usage: int

    @property
    def cuda_time_total(self) -> float:
        return self.device_time_total

    @property
    def self_cuda_time_total(self) -> float:
        return self.self_device_time_total

    @property
    def cuda_memory_usage(self) -> int:
        return self.device_memory_usage

    @property
    def self_cuda_memory_usage(self) -> int:
        return self.self_device_memory_usage


def _parsed(shapes: str | None) -> list[Any] | str:
    try:
        return list(json.loads(shapes or ""))
    except (ValueError, TypeError, RecursionError):
        return shapes or ""


def _average(name: str, calls: int, shapes: str | None, own: Any, total: Any) -> KeyAverage:
    """`own` and `total` are pairs of figures: with the bytes of the CPU, and of the GPU."""
    return KeyAverage(
        key=name,
        count=calls,
        input_shapes=_parsed(shapes),
        flops=whole(int(own[0]["flops_low"]), int(own[0]["flops_high"]))
        if own[0]["formula_calls"]
        else None,
        cpu_time_total=int(total[0]["cpu_ns"]) / 1e3,
        self_cpu_time_total=int(own[0]["cpu_ns"]) / 1e3,
        device_time_total=int(total[0]["gpu_ns"]) / 1e3,
        self_device_time_total=int(own[0]["gpu_ns"]) / 1e3,
        cpu_memory_usage=int(total[0]["bytes_allocated"]),
        self_cpu_memory_usage=int(own[0]["bytes_allocated"]),
        device_memory_usage=int(total[1]["bytes_allocated"]),
        self_device_memory_usage=int(own[1]["bytes_allocated"]),
    )


def key_averages(snapshot: Snapshot, by_shapes: bool) -> list[KeyAverage]:
    """Operators, regions, and the kernels that neither launched: self figures count once."""
    text = key_reader(snapshot, "op")
    gpu = max(snapshot.main_device, CPU + 1)

    def grouped(*keys: str) -> Iterator[tuple[dict[str, Any], int, Any, Any]]:
        on_cpu, on_gpu = (tables.group(snapshot.total.table, keys, device) for device in (CPU, gpu))
        for pair in zip(on_cpu, on_gpu, strict=True):
            names = {key: text(int(pair[0]["keys"][key])) for key in keys}
            yield (
                names,
                int(pair[0]["calls"]),
                [g["self"] for g in pair],
                [g["total"] for g in pair],
            )

    averages = [
        _average(names["op"], calls, names.get("shapes"), own, total)
        for names, calls, own, total in grouped("op", *["shapes"] * by_shapes)
        if names["op"]
    ]
    outside_ops = {
        names["region"]: own for names, _, own, _ in grouped("region", "op") if not names["op"]
    }
    averages += [
        _average(names["region"], calls, None, outside_ops[names["region"]], total)
        for names, calls, _, total in grouped("region")
        if names["region"]
    ]
    averages += [
        _average(names["kernel"], calls, None, own, own)
        for names, calls, own, _ in grouped("region", "op", "kernel")
        if names["kernel"] and not names["op"] and not names["region"]
    ]
    return averages
