"""Time and profile a grid of models, shapes and dtypes."""

import argparse
from pathlib import Path

from torchprof.cli.messages import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", type=Path, metavar="CONFIG.yml", help="the grid, as torchao's microbenchmark file"
    )


def main(options: argparse.Namespace) -> int:
    from torchprof.bench import runner
    from torchprof.bench.document import ConfigError

    try:
        return 0 if runner.run(options.config, say) else 1
    except ConfigError as error:
        say(f"{options.config}: {error}")
        return 2
