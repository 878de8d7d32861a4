"""Each case that is named on the command line leaves a folder of two ranks' profiles."""

import contextlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchprof


def record(name, step, steps, **options):
    for _ in range(2):
        step()
    with torchprof.Profiler(output=f"{name}/{{rank}}.tprof", **options) as profiler:
        for _ in range(steps):
            step()
            profiler.step()


def take_turns(steps, **cases):
    """So that the machine's other work hits all alike. It also times each step by its own clock."""
    profilers = {name: torchprof.Profiler(timeline="off") for name in cases}
    times = {name: [] for name in cases}
    for turn in range(-2, steps):
        for name, step in cases.items():
            dist.barrier()
            with profilers[name] if turn >= 0 else contextlib.nullcontext() as profiler:
                start = time.perf_counter()
                step()
                if profiler:
                    times[name].append(1e6 * (time.perf_counter() - start))
                    profiler.step()
                    dist.barrier()  # gloo ends a range only after it has woken the caller
    for name, profiler in profilers.items():
        profiler.profile.save(f"{name}/{dist.get_rank()}.tprof")
        Path(name, f"{dist.get_rank()}.times").write_text(json.dumps(times[name]))


def sleeping():
    """It has no steps, and rank 1 starts recording earlier."""
    tensor, waited = torch.ones(256), []
    time.sleep(0.3 * (dist.get_rank() == 0))
    with torchprof.Profiler(output="sleeping/{rank}.tprof"):
        for _ in range(6):
            time.sleep(0.1 * (dist.get_rank() == 0))
            start = time.perf_counter()
            dist.all_reduce(tensor)
            waited.append(1e6 * (time.perf_counter() - start))
    Path("sleeping", f"{dist.get_rank()}.times").write_text(json.dumps(waited))


def accumulate(model, batch, micro_batches, sync_each):
    for index in range(micro_batches):
        last = index == micro_batches - 1
        with contextlib.nullcontext() if sync_each or last else model.no_sync():
            model(batch).sum().backward()
    model.zero_grad()


def ddp():
    model = DistributedDataParallel(nn.Linear(64, 32))
    record("ddp", lambda: accumulate(model, torch.ones(4, 64), 3, True), 4, timeline="off")


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    for module in (*model, model):
        fully_shard(module)
    record("fsdp", lambda: model(torch.ones(4, 64)).sum().backward(), 4)


def groups():
    group = dist.new_group(group_desc="pair")

    def step():
        dist.all_reduce(torch.ones(10))
        dist.all_reduce(torch.ones(10, dtype=torch.float64), group=group)
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(3), 1 - dist.get_rank())

    record("groups", step, 4)


def overlapped():
    """Rank 1 computes for longer than the all-reduce takes."""
    tensor, matrix = torch.ones(256), torch.ones(512, 512)

    def step():
        time.sleep(0.05 * (dist.get_rank() == 0))
        work = dist.all_reduce(tensor, async_op=True)
        while dist.get_rank() == 1 and not work.is_completed():
            matrix @ matrix
        work.wait()

    record("overlapped", step, 4)


def straggler():
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))))
    even, uneven = torch.randn(1024, 256), torch.randn(1024 * (8 if dist.get_rank() else 1), 256)
    take_turns(
        40,
        uneven=lambda: accumulate(model, uneven, 1, True),
        even=lambda: accumulate(model, even, 1, True),
    )


def exposed():
    model, batch = DistributedDataParallel(nn.Linear(2048, 2048)), torch.randn(16, 2048)
    take_turns(
        8,
        sync_each=lambda: accumulate(model, batch, 64, True),
        no_sync=lambda: accumulate(model, batch, 64, False),
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        globals()[case]()
    dist.barrier()
    dist.destroy_process_group()
