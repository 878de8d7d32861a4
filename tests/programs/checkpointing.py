"""Dropout is recomputed from the saved random state, by each of the two methods."""

import torch
from common import DEVICE, Net, batches, show, train
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


class Checkpointed(Net):
    def forward(self, x):
        for block, reentrant in zip(self.blocks, (False, True), strict=True):
            x = checkpoint(lambda x, block=block: dropout(block(x)), x, use_reentrant=reentrant)
        return x


torch.manual_seed(0)
model = Checkpointed().to(DEVICE)
train(model, batches())
show(model.parameters())
