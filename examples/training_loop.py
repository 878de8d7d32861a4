"""Records a training loop, saves the profile, and asks it two questions."""

import torch
from torch import nn

from torchprof import Profiler

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.utils.data.TensorDataset(torch.randn(2048, 128), torch.randint(10, (2048,)))

with Profiler(name="training", output="workspace/training.tprof") as prof:
    for inputs, labels in torch.utils.data.DataLoader(data, batch_size=128):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()

print(prof.profile)
print("\nFLOPs of backward, and who holds the peak:")
for row in prof.profile.rows("module", phase="backward"):
    if row.flops:
        print(f"  {row.module}: {row.flops:,}")
for row in prof.profile.rows("module", "memory_kind"):
    if row.bytes_at_peak:
        print(f"  {row.module}, {row.memory_kind}: {row.bytes_at_peak:,} bytes")
