"""Usage: parallel.py ddp|fsdp|fsdp2, with RANK and WORLD_SIZE set, and all ranks in one folder."""

import os
import sys
from pathlib import Path

import torch
from common import DEVICE, Block, Net, batches, show, train
from torch import distributed

kind, meeting = sys.argv[1], Path("meeting").absolute()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device("cpu")
distributed.init_process_group(
    "nccl" if DEVICE == "cuda" else "gloo", f"file://{meeting}", rank=rank, world_size=ranks
)
torch.manual_seed(0)
model = Net().to(device)
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif kind == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy({Block})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)
else:
    from torch.distributed.fsdp import fully_shard

    for part in [*model.blocks, model]:
        fully_shard(part)
torch.manual_seed(rank)
train(model, batches())
show(weight.to_local() if kind == "fsdp2" else weight for weight in model.parameters())
distributed.barrier()
distributed.destroy_process_group()
