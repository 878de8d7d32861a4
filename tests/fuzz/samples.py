"""Small files that between them fill every field, and reach most findings."""

import contextlib
import io
import itertools
import time
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.api.sampled import run_until
from tests.data import jobs, traces
from torchprof import Profiler, load


def _training():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    optimizer, kept = torch.optim.Adam(model.parameters(), foreach=False), []
    batches = DataLoader(torch.ones(1200, 64), 100)
    with Profiler(with_stack=True) as profiler:
        for index, batch in enumerate(batches):
            kept.append(model(batch))
            (batch @ batch.T).softmax(-1) @ batch
            model(batch).sum().backward()
            time.sleep(0.1 * (index == 9))
            optimizer.step()
        with contextlib.suppress(RuntimeError):
            torch.empty(1 << 50)
    return profiler.profile


def _sampled():
    model = nn.Linear(4, 4)
    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, lambda: model(torch.ones(4)), windows=2)
    return profiler.profile


def starved_step(index):
    t = 1000 * index
    calls = [("cudaStreamSynchronize", 200), ("cudaMalloc", 400), ("cudaFree", 550)]
    pointwise = [(t + 700 + 10 * number, name) for number, name in enumerate(("mul", "add", "exp"))]
    copy = "Memcpy HtoD (Pageable -> Device)"
    return [
        *traces.training_step(index, length=1000, held=1 << 20),
        *jobs.nccl(t + 95, t + 100, 20),
        traces.op("aten::mm", t + 120, 9, dims=[[1001, 999], [999, 1003]]),
        *traces.launched("sgemm", t + 122, t + 125, 90),
        *(traces.span("cuda_runtime", name, t + at, 100) for name, at in calls),
        *traces.launched(copy, t + 310, t + 315, 70, category="gpu_memcpy", bytes=1 << 20),
        *(traces.op(f"aten::{name}", at, 5, dims=[[1 << 20]]) for at, name in pointwise),
        *itertools.chain(*(traces.launched(name, at + 1, at + 3, 9) for at, name in pointwise)),
    ]


def write_samples(folder):
    """Returns their paths. `job` is a folder of ranks."""
    card = {"id": 0, "name": "NVIDIA H200", "totalGlobalMem": 1 << 21, "computeMajor": 9}
    events = [event for index in range(6) for event in starved_step(index)]
    events.append(traces.memory(5990, 0, 1 << 40, 4096, name="[OutOfMemory]"))
    theirs = traces.write(folder / "theirs.json", events, deviceProperties=[card])
    job = jobs.write_job(folder / "traced", [300, 900])
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        profiles = {"cpu": _training(), "sampled": _sampled(), "gpu": load(theirs)}
        for name, profile in (profiles | {"merged": load(job)}).items():
            profile.save(folder / f"{name}.tprof")
        profiles["gpu"].export_chrome_trace(folder / "ours.json")
    for trace in job.iterdir():
        load(trace).save(folder / "job" / f"{trace.stem}.tprof")
    return [path for path in sorted(folder.iterdir()) if path != job]
