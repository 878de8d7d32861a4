"""Print the report of a saved profile, or its figures grouped as you choose.

Warm-up steps are left out.
"""

import argparse
import json

from torchprof.cli.messages import warnings_as_lines
from torchprof.data.files import same_file


def _keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",")]


def _condition(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    if value and key in ("thread", "rank"):
        if not value.isdecimal():
            raise argparse.ArgumentTypeError(f"{key} is a number, not {value!r}")
        return key, int(value)
    return key, value or None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a profile, a trace, or a folder of ranks")
    parser.add_argument(
        "--by",
        metavar="KEY,...",
        type=_keys,
        action="extend",
        default=[],
        help="group by any of region, module, op, shapes, kernel, phase, thread, line, device, "
        "rank and memory_kind",
    )
    parser.add_argument(
        "--where",
        metavar="KEY=VALUE",
        type=_condition,
        action="append",
        default=[],
        help="keep only the rows with this value; may be given for several keys",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", help="write the report as one page instead")


@warnings_as_lines()
def main(options: argparse.Namespace) -> int:
    from torchprof.result import load
    from torchprof.views import rows

    where = dict(options.where)
    if len(where) < len(options.where):
        raise ValueError("--where takes each key once")
    keys = list(dict.fromkeys([*options.by, *where]))
    if options.html is not None and (keys or options.json):
        raise ValueError("--html writes the whole report, so it takes no --by, --where or --json")
    profile = load(options.path)
    if options.html is not None:
        if same_file(options.html, options.path):
            raise ValueError(f"{options.html} is the profile itself; name another file with --html")
        profile.export_html(options.html)
        return 0
    if not keys and not options.json:
        print(profile, flush=True)
        return 0
    profile = profile.without_warmup()
    chosen = profile.rows(*options.by, **where)
    if options.json:
        document = profile.to_dict() | ({"rows": [vars(row) for row in chosen]} if keys else {})
        print(json.dumps(document), flush=True)
    else:
        table = rows.render(chosen, keys, profile.summary.recorded_steps, profile.quality.notes)
        print(table, flush=True)
    return 0
