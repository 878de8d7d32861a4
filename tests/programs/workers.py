"""Usage: workers.py fork|spawn. Each of two epochs starts its own workers."""

import sys

import torch
from common import DEVICE, Net, show, train
from sizes import BATCH, STEPS, WIDTH
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __len__(self):
        return STEPS // 2 * BATCH

    def __getitem__(self, index):
        return torch.nn.Tanh()(torch.randn(WIDTH).cumsum(0))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    loader = DataLoader(
        Noise(),
        BATCH,
        num_workers=2,
        multiprocessing_context=sys.argv[1],
        pin_memory=DEVICE == "cuda",
    )
    train(model, (batch.to(DEVICE, non_blocking=True) for _ in range(2) for batch in loader))
    show(model.parameters())
