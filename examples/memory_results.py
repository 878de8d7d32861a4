"""Measures the memory of single calls, samples it meanwhile, and saves the results as JSON."""

import torch
from torch import nn

from torchprof import MemoryProfiler, profile_model_training

device = "cuda" if torch.cuda.is_available() else "cpu"
queries = torch.randn(1, 4, 1024, 32, device=device)


def attention_by_hand() -> torch.Tensor:
    return (queries @ queries.mT).softmax(-1) @ queries


def attention_fused() -> torch.Tensor:
    return nn.functional.scaled_dot_product_attention(queries, queries, queries)


with MemoryProfiler() as session:
    session.start_monitoring(interval=0.01)
    print(session.profile(attention_by_hand))
    print(session.profile(attention_fused))
    session.save_results("workspace/results.json")

report = profile_model_training(nn.Linear(32, 1).to(device), queries[0])
print(report["epoch_summaries"])
