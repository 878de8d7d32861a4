"""Usage: compiled.py MODE"""

import sys

import torch
from common import DEVICE, Net, batches, show, train
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = torch.compile(Net().to(DEVICE), mode=sys.argv[1])
train(model, batches())
print(counters["stats"], counters["graph_break"], counters["inductor"]["cudagraph_skips"])
show(model.parameters())
