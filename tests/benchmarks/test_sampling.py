"""The benchmark of sampling, whose clock stands still between its turns."""

import argparse

import torch

from benchmarks import sampling
from tests.support import isolated, small_model


@isolated
def test_its_windows_hold_steps():
    figures = {}
    options = argparse.Namespace(seconds=0.3, turn=0.01, limit=1, save=False)
    model = small_model()
    sampling.measure(lambda: lambda: model(torch.ones(8, 32)), options, figures.update)
    assert 3 <= figures["recorded_steps"] < figures["steps"]
