"""Tensors without plain sizes. The sparse sums are of whole numbers, so exact in any order."""

import torch
from common import DEVICE, Net, batches, show
from sizes import BATCH, WIDTH

torch.manual_seed(0)
model = Net().to(DEVICE)
table = torch.nn.Embedding(BATCH, WIDTH, sparse=True, device=DEVICE)
optimizer = torch.optim.SparseAdam(table.parameters())
edges = torch.randint(2, (BATCH, BATCH), device=DEVICE).float()
total = torch.zeros(BATCH, WIDTH, device=DEVICE)
for batch in batches():
    with torch.no_grad():
        for layout in (torch.strided, torch.jagged):
            ragged = torch.nested.nested_tensor([batch[:3], batch[3:]], layout=layout)
            total += torch.cat(model(ragged).unbind())
    for graph in (edges.to_sparse(), edges.to_sparse_csr()):
        total += graph @ batch.round()
    optimizer.zero_grad()
    table(torch.randperm(BATCH, device=DEVICE)[:4]).square().sum().backward()
    optimizer.step()
show([total, table.weight])
