import pytest
import torch
from torch import nn
from torch.nn import functional

from torchprof.bench import models
from torchprof.bench.case import Case


def build(model_type, dtype="float64"):
    case = Case("", model_type, (3, 32, 5), "baseline", dtype, "cpu", None, False, False)
    return models.build(case, torch.device("cpu"))


@pytest.mark.parametrize(
    "name", ["sigmoid", "relu", "leaky_relu", "relu6", "gelu", "silu", "hardswish"]
)
def test_ln_linear_has_the_activation_that_it_names(name):
    model, inputs = build(f"ln_linear_{name.replace('_', '')}")
    (weight,) = model.parameters()
    assert (inputs.shape, weight.shape) == ((3, 32), (5, 32))
    weight.data *= 50  # past where ReLU6 differs from ReLU
    expected = getattr(functional, name)(functional.layer_norm(inputs, [32]) @ weight.T)
    torch.testing.assert_close(model(inputs), expected)


def test_the_transformer_block_attends_as_torch_does():
    block, inputs = build("transformer_block")
    attention = nn.MultiheadAttention(32, 8, bias=False, batch_first=True)
    attention.in_proj_weight, attention.out_proj.weight = block.qkv.weight, block.projection.weight
    hidden = inputs + attention(*[block.attention_norm(inputs)] * 3)[0]
    assert inputs.shape == (3, 16, 32)
    assert sum(p.numel() for p in block.parameters()) == 12 * 32 * 32 + 2 * 32
    torch.testing.assert_close(block(inputs), hidden + block.mlp(hidden))


def test_only_floating_tensors_of_an_own_model_are_cast():
    model, inputs = build("tests.bench.factories:mixed", "bfloat16")
    assert not model.training
    assert (model.real.dtype, model.complex.dtype) == (torch.bfloat16, torch.complex64)
    assert (inputs["values"].dtype, inputs["ids"].dtype) == (torch.bfloat16, torch.int64)
