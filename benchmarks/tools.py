"""The profilers that the benchmarks compare, at equal detail."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity

import torchprof

# Keywords that both profilers take.
DETAILS: dict[str, dict[str, bool]] = {
    "cuda": {"record_shapes": False, "profile_memory": False, "with_flops": False},
    "shapes": {"record_shapes": True, "profile_memory": False, "with_flops": False},
    "full": {"record_shapes": True, "profile_memory": True, "with_flops": True},
    "stacks": {
        "record_shapes": True,
        "profile_memory": True,
        "with_flops": True,
        "with_stack": True,
    },
}


def activities(detail: str) -> list[ProfilerActivity]:
    on_gpu = torch.cuda.is_initialized()
    return [ProfilerActivity.CPU] * (detail != "cuda") + [ProfilerActivity.CUDA] * on_gpu


class Control:
    def __init__(self, detail: str) -> None:
        self.detail = detail
        self.profiler: Any = None

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def count(self) -> int | None:
        """What the last recording saw: kernels, copies and memsets, or without a GPU operators."""
        return None


class Torchprof(Control):
    def start(self) -> None:
        options = DETAILS[self.detail]
        self.profiler = torchprof.Profiler(torch_prof_activities=activities(self.detail), **options)
        self.profiler.start()

    def stop(self) -> None:
        self.profiler.stop()

    def count(self) -> int:
        summary = self.profiler.profile.summary
        return summary.kernels + summary.copies + summary.memsets or summary.op_calls


class TorchProfiler(Control):
    def start(self) -> None:
        self.profiler = torch.profiler.profile(
            activities=activities(self.detail), **DETAILS[self.detail]
        )
        self.profiler.start()

    def stop(self) -> None:
        self.profiler.stop()

    def count(self) -> int:
        events = [
            event
            for event in self.profiler.profiler.kineto_results.events()
            if not event.is_user_annotation() and event.name() != "[memory]"
        ]
        on_gpu = sum(event.device_type() == torch.autograd.DeviceType.CUDA for event in events)
        return on_gpu or sum(not event.is_python_function() for event in events)


TOOLS = {"control": Control, "torchprof": Torchprof, "torch.profiler": TorchProfiler}
