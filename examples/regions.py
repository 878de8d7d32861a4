"""Names parts of a program with a decorator, a `with` block and a wrapped module."""

import torch
from torch import nn

from torchprof import (
    ProfiledModule,
    get_profile,
    get_profile_results,
    profile_context,
    profile_function,
)

device = "cuda" if torch.cuda.is_available() else "cpu"
encoder = ProfiledModule(nn.Linear(512, 512).to(device), name="encoder")


@profile_function
def step(batch: torch.Tensor) -> None:
    loss = encoder(batch).square().mean()
    with profile_context("backward"):
        loss.backward()


for _ in range(5):
    step(torch.randn(256, 512, device=device))

for result in get_profile_results(limit=3):
    print(result)
print(f"\n{get_profile()}")
