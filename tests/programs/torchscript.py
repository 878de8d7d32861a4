"""Traces, saves, loads and freezes one model, and trains a scripted one."""

import torch
from common import DEVICE, Block, Net, batches, show, train

torch.manual_seed(0)
batch = next(batches())
traced = torch.jit.trace(Block().to(DEVICE).eval(), batch)
print(traced.inlined_graph)
traced.save("traced.pt")
output = torch.jit.freeze(torch.jit.load("traced.pt"))(batch)
model = Net().to(DEVICE)
train(torch.jit.script(model), batches())
show([*model.parameters(), output])
