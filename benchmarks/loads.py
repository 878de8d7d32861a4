"""The programs that the benchmarks time. Each builder returns a function that runs one step."""

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], object]


def tiny_ops(device: str = "cuda") -> Step:
    values = torch.zeros(256, device=device)

    def step() -> None:
        for _ in range(1000):
            values.add_(1)

    return step


def gpt2(**options: object) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config(**options))


def resnet50() -> nn.Module:
    from torchvision.models import resnet50

    with torch.device("cuda"):
        return resnet50().to(memory_format=torch.channels_last)


def images(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)


def training(loss_of: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_initialized()):
            loss = loss_of()
        loss.backward()
        optimizer.step()

    step.optimizer = optimizer
    return step


def gpt2_inference() -> Step:
    model = gpt2().to(torch.bfloat16).eval()
    tokens = torch.randint(50257, (1, 16), device="cuda")
    return torch.no_grad()(lambda: model(tokens))


def resnet50_training() -> Step:
    model, batch, labels = resnet50(), images(32), torch.randint(1000, (32,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    return training(lambda: nn.functional.cross_entropy(model(batch), labels), optimizer)


def gpt2_training() -> Step:
    model, tokens = gpt2(), torch.randint(50257, (8, 1024), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return training(lambda: model(tokens, labels=tokens, use_cache=False).loss, optimizer)


@torch.no_grad()
def graph_replay() -> Step:
    model, batch = resnet50().half().eval(), images(1).half()
    for _ in range(3):
        model(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(batch)
    return lambda: (graph.replay(), model, batch, output)  # the graph needs their memory


def llama() -> nn.Module:
    """0.2 billion parameters, so that the GPU holds one for each tool."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4}
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(**sizes)).to(torch.bfloat16)


def compiled_llama() -> Step:
    model, tokens = llama(), torch.randint(32000, (1, 512), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for layer in model.model.layers:
        layer.compile()  # they share one graph, so compiling is quick
    return training(lambda: model(tokens, labels=tokens, use_cache=False).loss, optimizer)


def decoding(model: nn.Module, prompt: torch.Tensor) -> Step:
    """A step is one token. The context starts again after 64, so that all turns do like work."""
    token, cache = prompt, None

    @torch.no_grad()
    def step() -> int:
        nonlocal token, cache
        if cache is not None and cache.get_seq_length() == prompt.shape[1] + 64:
            token, cache = prompt, None
        output = model(token, past_key_values=cache, use_cache=True)
        token, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        return int(token)

    return step


def llama_decode() -> Step:
    step = decoding(llama().eval(), torch.randint(32000, (1, 16), device="cuda"))
    for _ in range(65):  # cuDNN plans its attention anew for each length, in about 35 ms
        step()
    return step


def tiny_adds() -> Step:
    return tiny_ops("cpu")


def mlp_training() -> Step:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(64)))
    batch = torch.randn(8, 16)
    return training(lambda: model(batch).sum(), torch.optim.SGD(model.parameters(), 1e-3))


def encoder_training() -> Step:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    model, batch = nn.TransformerEncoder(layer, 2), torch.randn(8, 32, 128)
    return training(lambda: model(batch).square().mean(), torch.optim.SGD(model.parameters(), 1e-3))


def tiny_linears() -> Step:
    model, batch = nn.Sequential(*(nn.Linear(4, 4) for _ in range(500))), torch.randn(1, 4)
    return torch.no_grad()(lambda: model(batch))


def narrow_gpt2() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(n_embd=16, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    ).eval()
    tokens = torch.randint(64, (1, 16))
    return torch.no_grad()(lambda: model(tokens))


def narrow_resnet50() -> Step:
    from transformers import ResNetConfig, ResNetModel

    model = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4))
    batch, optimizer = torch.randn(2, 3, 16, 16), torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    return training(lambda: model(batch).pooler_output.mean(), optimizer)


EAGER_GPU_LOADS = (tiny_ops, gpt2_inference, resnet50_training, gpt2_training)
GPU_LOADS = (*EAGER_GPU_LOADS, graph_replay, llama_decode, compiled_llama)
CPU_LOADS = (tiny_adds, mlp_training, tiny_linears)
NARROW_LOADS = (narrow_gpt2, narrow_resnet50)  # for the CPU; they need transformers
BY_NAME = {load.__name__: load for load in (*GPU_LOADS, *CPU_LOADS, *NARROW_LOADS)}
CROWDING_LOADS = (gpt2_training,)  # a step takes about 15 GB


def import_models() -> None:
    """Ahead of a fork, so that the children need not."""
    import torchvision.models  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
