"""torchao's quantization recipes, by the names that its microbenchmarks give them."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchprof.bench.case import CaseError

if TYPE_CHECKING:
    from torch import nn


def _int4(group_size: int, algorithm: str) -> Callable[[Any], Any]:
    # This packing runs on PyTorch's own kernel. torchao's default needs another package.
    return lambda ao: ao.Int4WeightOnlyConfig(
        group_size=group_size,
        int4_packing_format="tile_packed_to_4d",
        int4_choose_qparams_algorithm=algorithm,
    )


def _float8(granularity: str) -> Callable[[Any], Any]:
    return lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=getattr(ao, granularity)()
    )


# Each makes its configuration from the module torchao.quantization.
_CONFIGS: dict[str, Callable[[Any], Any]] = {
    "int8wo": lambda ao: ao.Int8WeightOnlyConfig(),
    "int8dq": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
    "float8wo": lambda ao: ao.Float8WeightOnlyConfig(),
    "float8dq": _float8("PerTensor"),
    "float8dq-tensor": _float8("PerTensor"),
    "float8dq-row": _float8("PerRow"),
    **{f"int4wo-{size}": _int4(size, "tinygemm") for size in (32, 64, 128, 256)},
    **{f"int4wo-{size}-hqq": _int4(size, "hqq") for size in (32, 64, 128, 256)},
}


def checked(name: object) -> str:
    if not isinstance(name, str) or name not in _CONFIGS:
        raise CaseError(f"{name!r:.80} is not supported; use baseline, {', '.join(_CONFIGS)}")
    return name


def quantize(model: "nn.Module", name: str) -> str | None:
    """In place. Returns a note if only some of the linear layers took the recipe."""
    from torch import nn

    try:
        ao = importlib.import_module("torchao.quantization")
    except ImportError as error:
        raise CaseError(f"{name} needs torchao ({error}); pip install torchao") from None
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    before = [type(layer.weight) for layer in layers]
    ao.quantize_(model, _CONFIGS[name](ao))
    # torchao passes over a layer whose shape does not suit the recipe, and raises nothing.
    changed = sum(type(layer.weight) is not old for layer, old in zip(layers, before, strict=True))
    verdict = f"{name} quantized {changed} of the model's {len(layers)} linear layers"
    if not changed:
        raise CaseError(f"{verdict}, so this would time the baseline")
    return verdict if changed < len(layers) else None
