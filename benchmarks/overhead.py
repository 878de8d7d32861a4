"""Step time while recording and after it, as a ratio to a process that never profiles.

    python -m benchmarks.overhead [--loads ...] [--tools ...] [--details ...] [--json FILE]

Every tool has a process of its own, since one tool's residue would taint the next. They take
turns on the same cores. A tool's ratio to the control is divided by its ratio from before it
first started, which takes out what differs between processes. The noise beside a figure is two
standard errors, and a second control shows what is left of it.

The details are cuda (CUDA activity alone; Proton's shadow context), full (torchprof's defaults;
Proton's Python context), shapes, and stacks (full, and with_stack). To compare variants:

    --loads tiny_ops --details full --tools floor torchprof torchprof:timeline=off torchprof:NAME=1
"""

import argparse
import dataclasses
import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import floor, loads, tools
from benchmarks.overhead_targets import EAGER, Figures, added, judge
from benchmarks.targets import print_targets
from benchmarks.turns import CONTROL, SECOND_CONTROL, Measured, Rota, finish
from torchprof.record import bridge, cuda

__all__ = ["add_tool_argument", "finish", "prepare_to_fork"]

GROUPS = {"gpu": loads.GPU_LOADS, "cpu": loads.CPU_LOADS}
DEFAULT_DETAILS = {"gpu": ("cuda", "full"), "cpu": ("full", "stacks")}
# Each turn is a new recording, and a shorter one would have nothing but its first steps.
DEFAULT_TURN_S = {"gpu": 0.07, "cpu": 0.07}
DEFAULT_SECONDS = {"gpu": 2.6, "cpu": 1.8}


def prepare_to_fork(cpu_only: bool = False, with_floor: bool = False, models: bool = True) -> bool:
    """Does once what every child would, without starting CUDA. Says whether a GPU is used."""
    on_gpu = cuda.gpu_count() > 0 and not cpu_only
    torch.set_num_threads(1)
    with ThreadPoolExecutor() as compilers:
        if with_floor:
            compilers.submit(floor.build)  # if it fails, the floor's own process says so
        loading = [compilers.submit(bridge.load_bridge)]
        if on_gpu:
            loading.append(compilers.submit(bridge.load_cuda_bridge))
        if on_gpu and models:
            loads.import_models()
    for problem in filter(None, (unit.result() for unit in loading)):
        raise SystemExit(f"torchprof would not record everything: {problem}")
    return on_gpu


def add_tool_argument(parser: argparse.ArgumentParser, default: list[str]) -> None:
    def variant(text: str) -> str:
        try:
            tools.settings_of(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    parser.add_argument(
        "--tools",
        nargs="+",
        type=variant,
        default=default,
        metavar="TOOL[:KEY=VALUE,...]",
        help="a key in capitals is an environment variable, and another an option of the tool; "
        f"by default {' '.join(default)}",
    )


def figures_of(result: Measured, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    cells = {name: dict(result.seen.get(name, {})) for name in (SECOND_CONTROL, *names)}
    for name, cell in cells.items():
        for phase in ("recording", "after"):
            if ratio := result.ratio(name, phase):
                cell[phase], cell[f"{phase}_noise"] = ratio
    return {CONTROL: {"step_ms": 1e3 * result.step_s()}} | cells


def print_rows(title: str, figures: Figures, text: Callable[[dict[str, Any]], str | None]) -> None:
    names = list(dict.fromkeys(name for cells in figures.values() for name in cells))
    rows = {name: [text(cells.get(name, {})) for cells in figures.values()] for name in names}
    rows = {name: row for name, row in rows.items() if any(row)}
    width = max(26, *map(len, names))
    for name, row in ({f"\n{title:{width}}": list(figures)} | rows).items() if rows else ():
        cells = (
            f"{cell or '-':>{max(12, len(load))}}" for load, cell in zip(figures, row, strict=True)
        )
        print(f"{name:{width}}", *cells)


def ratio_text(phase: str) -> Callable[[dict[str, Any]], str | None]:
    def text(cell: dict[str, Any]) -> str | None:
        if "step_ms" in cell and phase == "recording":
            return f"{cell['step_ms']:.2f} ms"
        return f"{cell[phase]:.2f} ±{cell[f'{phase}_noise']:.2f}" if phase in cell else None

    return text


def estimate_text(cell: dict[str, Any]) -> str:
    estimate = cell.get("estimate_pct")
    measured = f"{100 * (cell['recording'] - 1):.0f}" if "recording" in cell else "-"
    return f"{'None' if estimate is None else f'{estimate:.0f}'} / {measured}"


def print_counts(figures: Figures) -> None:
    print("\nCounts a step")
    for load, cells in figures.items():
        agreed, differing = [], []
        for what in floor.COUNTED:
            counts = {n: c["counts"][what] for n, c in cells.items() if what in c.get("counts", {})}
            if len(values := set(counts.values())) == 1:
                agreed.append(f"{values.pop():,g} {what} by {len(counts)} of {len(counts)}")
            elif counts:
                differing.append(
                    f"{what} DIFFER: " + ", ".join(f"{n} {c:g}" for n, c in counts.items())
                )
        differing += [
            f"{n}: {c['counts_problem']}" for n, c in cells.items() if "counts_problem" in c
        ]
        print(f"{load:18}", "; ".join(agreed + differing))


def print_report(figures: Figures, entrants: dict[str, tuple[str, str]]) -> None:
    print_rows("While recording", figures, ratio_text("recording"))
    means = {name: added(figures, name, EAGER) for name in entrants}
    if known := [f"{name} {mean:.3f}" for name, mean in means.items() if mean is not None]:
        print("\nAdded, mean of the eager loads:", ", ".join(known))
    print_rows("After stop", figures, ratio_text("after"))
    ours = {name for name, (tool, _) in entrants.items() if tools.kind_of(tool) == "torchprof"}
    if ours:
        of_ours = {
            load: {n: c for n, c in cells.items() if n in ours} for load, cells in figures.items()
        }
        print_rows("overhead_pct / measured", of_ours, lambda cell: cell and estimate_text(cell))
    print_counts(figures)


def parse_arguments() -> tuple[argparse.Namespace, dict[str, dict[str, Any]]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*GROUPS, *(load.__name__ for group in GROUPS.values() for load in group)]
    parser.add_argument("--loads", nargs="+", choices=names, help="by default all that can run")
    add_tool_argument(parser, ["torchprof", "floor", "torch.profiler", "proton"])
    parser.add_argument("--details", nargs="+", choices=tools.DETAILS, help=f"{DEFAULT_DETAILS}")
    parser.add_argument("--seconds", type=float, help=f"a process and load; {DEFAULT_SECONDS}")
    parser.add_argument("--turn", type=float, help=f"seconds of steps a turn; {DEFAULT_TURN_S}")
    parser.add_argument("--no-after", action="store_true", help="skip the steps after stop")
    parser.add_argument("--patience", type=float, default=20, help="seconds until a tool has hung")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    wanted = set(options.loads or (GROUPS if cuda.gpu_count() else ["cpu"]))
    chosen = {
        group: {load.__name__: load for load in members if {group, load.__name__} & wanted}
        for group, members in GROUPS.items()
    }
    if chosen["gpu"] and not cuda.gpu_count():
        parser.error(f"there is no GPU for {', '.join(chosen['gpu'])}")
    return options, {group: builders for group, builders in chosen.items() if builders}


def rota_of(group: str, builders: dict[str, Any], options: argparse.Namespace) -> Rota:
    entrants = {
        f"{variant} {detail}": (variant, detail)
        for detail in options.details or DEFAULT_DETAILS[group]
        for variant in options.tools
        if tools.TOOLS[tools.kind_of(variant)].offers(detail, group == "gpu")
    }
    # Cores differ in speed from moment to moment, so a load of one thread gets only one.
    cores = set(sorted(os.sched_getaffinity(0))[-4 if group == "gpu" else -1 :])
    seconds = options.seconds or DEFAULT_SECONDS[group]
    turn_s = options.turn or DEFAULT_TURN_S[group]
    return Rota(entrants, builders, cores, seconds, turn_s, options.patience)


def main() -> None:
    start = time.monotonic()
    options, chosen = parse_arguments()
    with_floor = "floor" in map(tools.kind_of, options.tools)
    needs_models = bool(chosen.get("gpu", {}).keys() - {loads.tiny_ops.__name__})
    prepare_to_fork("gpu" not in chosen, with_floor, needs_models)
    if loads.mlp_training in chosen.get("cpu", {}).values():
        importlib.import_module("torch._dynamo")  # or each process's optimizer does
    print(f"imports {time.monotonic() - start:.0f} s", end="; ", flush=True)
    figures: Figures = {}
    entrants, failures, rounds = {}, {}, {}
    document = {"torch": torch.__version__, "arguments": sys.argv[1:], "figures": figures}
    document |= {"failures": failures, "rounds": rounds}
    for group, builders in chosen.items():
        rota = rota_of(group, builders, options)
        entrants |= rota.entrants
        for done in rota.run(after=not options.no_after):
            print(f"{done} {time.monotonic() - start:.0f} s", end="; ", flush=True)
            for load, result in rota.results.items():
                if result.turns:
                    figures[load], rounds[load] = figures_of(result, rota.entrants), result.turns
            failures |= {
                f"{name}, on the {group.upper()}": why for name, why in rota.failures.items()
            }
            if options.json:
                options.json.write_text(json.dumps(document, indent=1))
    targets = [
        target
        for variant, detail in entrants.values()
        if tools.kind_of(variant) == "torchprof"
        for target in judge(figures, variant, detail, entrants)
    ]
    if options.json:
        document["targets"] = [dataclasses.asdict(t) | {"verdict": t.verdict} for t in targets]
        options.json.write_text(json.dumps(document, indent=1))
    print(f"\n\ntorch {torch.__version__}")
    print_report(figures, entrants)
    for name, why in failures.items():
        print(f"\nFAILED: {name}, {why}")
    print_targets(targets)
    print("The other targets: benchmarks.instructions, benchmarks.stopping, benchmarks.threads")


if __name__ == "__main__":
    main()
