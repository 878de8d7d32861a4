import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from torchprof import Profiler


def test_a_weight_that_wraps_other_tensors_counts_as_those():
    model = nn.Identity()
    inner = TwoTensor(torch.ones(100), torch.ones(100))
    model.weight = nn.Parameter(TwoTensor(inner, inner.clone()), requires_grad=False)
    with Profiler() as profiler:
        model(None)
    assert profiler.profile.summary.peak_bytes == 4 * 100 * 4
