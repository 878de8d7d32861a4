"""Time and profile a grid of models, shapes and dtypes."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", type=Path, metavar="CONFIG.yml", help="the grid, as torchao's microbenchmark file"
    )


def main(options: argparse.Namespace) -> int:
    from torchprof.bench import runner
    from torchprof.bench.document import ConfigError

    try:
        return 0 if runner.run(options.config) else 1
    except ConfigError as error:
        runner.say(f"{options.config}: {error}")
    except OSError as error:
        runner.say(f"the run stopped: {error}")
    return 2
