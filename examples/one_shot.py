"""Profiles a model from its input's shape alone, then writes a trace and an allocator snapshot."""

import torch
from torch import nn

from torchprof import generate_memory_profile, generate_model_profile, profile

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).to(device)
images = torch.randn(8, 3, 64, 64, device=device)

print(profile(model, batchsize_per_replica=8, input_shape=(3, 64, 64)))
print(generate_model_profile(model, images, "workspace/trace.json"))
if device == "cuda":
    print(generate_memory_profile(model, images, "workspace/memory.pickle"))
