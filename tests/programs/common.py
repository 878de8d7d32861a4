"""What the programs share. None of them knows of torchprof.

Their results must be the same in every run, so they keep away from the GPU's kernels that add
in any order: fused attention's backward, scatters, and the reductions that inductor tunes.
"""

import hashlib

import torch
from sizes import BATCH, BLOCKS, HIDDEN, STEPS, VOCABULARY, WIDTH
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.blocks = nn.Sequential(*(block() for _ in range(BLOCKS)))

    def forward(self, x):
        return self.blocks(x)


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=BLOCKS,
        num_attention_heads=2,
        attn_implementation="eager",
        eos_token_id=None,
        pad_token_id=0,
    )
    return LlamaForCausalLM(config)


def batches():
    return (torch.randn(BATCH, WIDTH, device=DEVICE) for _ in range(STEPS))


def train(model, data, forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for batch in data:
        optimizer.zero_grad()
        (forward or model)(batch).square().mean().backward()
        optimizer.step()


def show(tensors):
    """Every bit of them, and of the random state."""
    digest = hashlib.sha256()
    for tensor in [*tensors, torch.rand(4), torch.rand(4, device=DEVICE)]:
        assert tensor.isfinite().all()
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    print("result", digest.hexdigest())
