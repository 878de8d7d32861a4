"""Records three steps in every ten, and writes tables and a trace for Perfetto."""

import torch
from torch import nn

from torchprof import TorchProfileWrapper

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).to(device)
images = torch.randn(4, 3, 32, 32, device=device)
schedule = torch.profiler.schedule(wait=6, warmup=1, active=3)

with TorchProfileWrapper(name="schedule", schedule=schedule) as prof:
    for _ in range(30):
        model(images).sum().backward()
        prof.step()

prof.finalize("workspace")
print(prof.table(row_limit=5))
print(f"The tables and the trace are in {prof.output_dir('workspace')}")
