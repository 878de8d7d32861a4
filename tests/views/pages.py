"""Profiles for the tests of the HTML report."""

import json
import re

import torch
from torch import nn
from torch.nn import functional

import torchprof
from tests.data.traces import launched, module, op, span, write

AWKWARD = [
    "</script><script>document['title']='taken'</script>",
    "<img src=x onerror=alert(1)>",
    "<!--<script>",
    "\"'&amp; \\ \u65e5\U0001f600 {{ 7*7 }}",
]


def content_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def blocks():
    """Three blocks that are alike, and a head."""
    body = [nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*body)
    model.add_module("head", nn.Linear(32, 16))
    return model


def training(model=None, steps=6, **options):
    model = model or blocks()
    optimizer = torch.optim.SGD(model.parameters())
    with torchprof.Profiler(**options) as profiler:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(8, 32)).sum().backward()
            optimizer.step()
    return profiler.profile


def awkward():
    model = nn.Sequential()
    for name in AWKWARD:
        model.add_module(name, nn.Linear(32, 32))
    with torchprof.Profiler(name=AWKWARD[0]) as profiler:
        for _ in range(3):
            with torch.profiler.record_function(AWKWARD[1]):
                model(torch.ones(8, 32))
    return profiler.profile


def hoarding():
    """Forward passes that save tensors for a backward that never comes."""
    model = blocks()
    with torchprof.Profiler() as profiler:
        for _ in range(4):
            model(torch.ones(4096, 32))
    return profiler.profile


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(10, 8)

    def forward(self, ids, cache):
        new = self.tokens(ids)[:, None]
        cache = torch.cat([cache, new], 2)
        return functional.scaled_dot_product_attention(new, cache, cache), cache


def generating(prompts, new_tokens, **options):
    model = Decoder()
    with torch.no_grad(), torchprof.Profiler(**options) as profiler:
        for length in prompts:
            ids, cache = torch.zeros(2, length, dtype=torch.long), torch.empty(2, 1, 0, 8)
            for _ in range(new_tokens):
                _, cache = model(ids, cache)
                ids = ids[:, :1]
    return profiler.profile


def starved_gpu(path):
    """A step of warm-up, then steps of 1,200 and 3,000 us. In each the GPU works for the last 300,
    and until 100 before that the host waits for a batch."""
    events, start = [], 0
    for index, length in enumerate((1000, 1200, 3000)):
        end = start + length
        loader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        events += [
            span("user_annotation", f"ProfilerStep#{index}", start, length),
            span("user_annotation", loader, start, length - 400),
            module("Net_0", end - 400, 110),
            op("aten::mm", end - 390, 95, dims=[[8, 4], [4, 2]]),
            *launched("gemm", end - 302, end - 300, 300),
        ]
        start = end
    return torchprof.load(write(path / "starved.json", events))
