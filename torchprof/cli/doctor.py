"""Build the bridge ahead of time, and say what works here, what does not, and the fix.

It exits with 1 if something is broken. Having no GPU is not that.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(options: argparse.Namespace) -> int:
    from torchprof.cli.checks import run_checks
    from torchprof.views.text import printable

    broken = False
    for state, subject, sentence in run_checks():
        print(f"{state:<8}{subject:<13}{printable(sentence)}", flush=True)
        broken |= state == "BROKEN"
    return int(broken)
