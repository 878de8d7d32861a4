"""Profiles a small transformer's forward and backward pass, on the GPU if there is one."""

import torch
from torch import nn

from torchprof import profile_model


class Transformer(nn.Module):
    def __init__(self, vocabulary: int = 2048, width: int = 256, layers: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.randint(2048, (64, 512) if device == "cuda" else (4, 64), device=device)

    records, extras = result = profile_model(Transformer().to(device), tokens, backward=True)

    print(result)
    print(f"\nThe costliest of {len(records)} records is {records[0].op}.")
