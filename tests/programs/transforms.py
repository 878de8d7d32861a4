"""Gradients for each sample, and a forward-mode derivative, by torch.func."""

import torch
from common import DEVICE, Net, batches, show
from torch.func import functional_call, grad, jvp, vmap

torch.manual_seed(0)
model = Net().to(DEVICE)
weights = {name: weight.detach() for name, weight in model.named_parameters()}


def loss(weights, sample):
    return functional_call(model, weights, sample).square().mean()


for batch in batches():
    gradients = vmap(grad(loss), in_dims=(None, 0))(weights, batch)
    weights = {name: weights[name] - 0.01 * gradients[name].mean(0) for name in weights}
slope = jvp(lambda weights: loss(weights, batch), (weights,), (weights,))
show([*weights.values(), *slope])
