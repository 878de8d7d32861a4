"""What seeing inside torch.compile costs: in compiling, and in each recorded step.

A step is compared with the same step with the graph left as one row, in short turns in one
recording. A compile is timed in new processes with empty caches, with and without a recording.
Compiles vary by more than our part of them, so that part is also timed by itself.
"""

import argparse
import difflib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from benchmarks import loads
from benchmarks.targets import Target, print_targets
from benchmarks.turns import finish, median_and_error
from torchprof import Profiler
from torchprof.record.engine import ENGINE
from torchprof.record.inductor import graphs, origins, places
from torchprof.record.sources.compiled_graphs import CompiledGraphs

UNTIMED_STEPS, TIMED_STEPS = 10, 10  # in a turn
SHOWN_LINES = 40  # of wrappers that differ


def gpt2_inference(layers: int) -> loads.Step:
    model = torch.compile(loads.gpt2(n_layer=layers, use_cache=False).bfloat16().eval())
    tokens = torch.randint(50257, (1, 16), device="cuda")
    return torch.no_grad()(lambda: model(tokens))


def gpt2_training(layers: int) -> loads.Step:
    """Its batch is small, so the GPU waits for the host and hides nothing."""
    model = loads.gpt2(n_layer=layers, use_cache=False)
    compiled, tokens = torch.compile(model), torch.randint(50257, (2, 128), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return loads.training(lambda: compiled(tokens).logits.sum(), optimizer)


def encoder_training(layers: int) -> loads.Step:
    layer = nn.TransformerEncoderLayer(64, 2, 256, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    compiled, batch = torch.compile(model), torch.randn(2, 16, 64)
    return loads.training(lambda: compiled(batch).sum(), torch.optim.SGD(model.parameters(), 1e-6))


LOADS = {load.__name__: load for load in (gpt2_inference, gpt2_training, encoder_training)}


def step_ratios(step: loads.Step, seconds: float) -> tuple[float, list[float]]:
    """A step's time as one row, and the ratio to that in each pair of turns."""

    source = ENGINE.source(CompiledGraphs)

    def turn(inside: bool) -> float:
        times = []
        with ExitStack() as hooks:
            if inside:
                source.start(hooks)
            for _ in range(UNTIMED_STEPS + TIMED_STEPS):
                began = time.perf_counter()
                step(), finish(), profiler.step()
                times.append(time.perf_counter() - began)
        return statistics.median(times[UNTIMED_STEPS:])

    pairs, end = [], time.monotonic() + seconds
    with Profiler() as profiler:
        ENGINE._started[source].close()
        while len(pairs) < 5 or time.monotonic() < end:
            order = (True, False) if len(pairs) % 2 else (False, True)
            pairs.append({inside: turn(inside) for inside in order})
    one_row = statistics.median(pair[False] for pair in pairs)
    return one_row, [pair[True] / pair[False] for pair in pairs]


def time_own_part(spent: list[float]) -> None:
    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args)
            finally:
                spent.append(time.perf_counter() - began)

        return call

    hooks = {origins: ("note_kernel_call", "observe"), places: ("note_pattern", "note_copy")}
    for module, names in hooks.items():
        for name in names:
            setattr(module, name, timed(getattr(module, name)))
    CompiledGraphs._describe = timed(CompiledGraphs._describe)


def compile_once(load: str, layers: int, recorded: bool) -> dict[str, Any]:
    from torch._inductor.codecache import PyCodeCache

    # Otherwise Inductor times each product with and without padding, and noise chooses the code.
    torch._inductor.config.force_shape_pad = True
    step, own = LOADS[load](layers), list[float]()
    time_own_part(own)
    with Profiler():  # its first start is no part of compiling
        finish()
    profiler, began = Profiler(), time.perf_counter()
    if recorded:
        profiler.start()
    step(), finish()
    seconds = time.perf_counter() - began
    if recorded:
        profiler.stop()
        assert graphs._wrappers, "the recording did not see inside"
    folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]  # which a GPU's wrapper names in comments
    texts = [open(m.__file__).read().replace(folder, "") for m in PyCodeCache.modules]  # noqa: PTH123, SIM115
    wrappers = "".join(text for text in texts if "def call(" in text).splitlines()
    return {"seconds": seconds, "own_seconds": sum(own), "wrappers": wrappers}


def compile_pairs(load: str, layers: int, pairs: int) -> list[Target]:
    """The two of a pair run at the same time, so that other load slows both."""
    runs = []
    for _ in range(pairs):
        with tempfile.TemporaryDirectory() as folder:
            processes = [
                subprocess.Popen(
                    [sys.executable, "-m", "benchmarks.compiled", load, f"--layers={layers}", once],
                    env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{index}"},
                    stdout=subprocess.PIPE,
                )
                for index, once in enumerate(("--once=plain", "--once=recorded"))
            ]
            runs.append([json.loads(process.communicate()[0]) for process in processes])
    for plain, recorded in runs:
        print(
            f"{load}: compiled in {plain['seconds']:.1f} s, recorded in {recorded['seconds']:.1f} s"
        )
        differences = difflib.unified_diff(plain["wrappers"], recorded["wrappers"], n=0)
        for line in itertools.islice(differences, SHOWN_LINES):
            print(line[:200])
    ratio = statistics.median(recorded["seconds"] / plain["seconds"] for plain, recorded in runs)
    own = statistics.median(100 * run["own_seconds"] / run["seconds"] for _, run in runs)
    same = all(plain["wrappers"] == recorded["wrappers"] != [] for plain, recorded in runs)
    return [
        Target(f"{load}: compile, % longer", 100 * (ratio - 1), at_most=5),
        Target(f"{load}: our part of the compile, %", own, at_most=5),
        Target(f"{load}: the wrappers are equal", same, at_least=1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", choices=LOADS)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=10, help="for the steps; 0 skips them")
    parser.add_argument("--pairs", type=int, default=1, help="of compiles")
    parser.add_argument("--once", choices=("plain", "recorded"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(json.dumps(compile_once(options.load, options.layers, options.once == "recorded")))
        return
    targets = compile_pairs(options.load, options.layers, options.pairs) if options.pairs else []
    if options.seconds:
        step = LOADS[options.load](options.layers)
        with Profiler():
            step(), step()
        one_row, ratios = step_ratios(step, options.seconds)
        ratio, error = median_and_error(ratios)
        print(f"{options.load}: {1e3 * one_row:.2f} ms a step as one row, {len(ratios)} pairs")
        name = f"{options.load}: recorded step, % longer"
        targets.append(Target(name, 100 * (ratio - 1), at_most=3, noise=200 * error))
    print_targets(targets)


if __name__ == "__main__":
    main()
