"""Runs the verb as the dispatcher does, and reads what it wrote."""

import argparse
import csv
from pathlib import Path

import yaml

from torchprof.cli import bench


def entry(*shapes, **keys):
    """One item of model_params."""
    listed = [list(shape) for shape in shapes or [(2, 8, 4)]]
    return {
        "matrix_shapes": [{"name": "custom", "shapes": listed}],
        "high_precision_dtype": "torch.float32",
        **keys,
    }


def write_config(*entries, **keys):
    path = Path("grid.yml")
    path.write_text(yaml.safe_dump({"output_dir": "out", "model_params": list(entries), **keys}))
    return path


def run_bench(path):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.main(parser.parse_args([str(path)]))


def csv_rows():
    (path,) = Path().rglob("*.csv")
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
