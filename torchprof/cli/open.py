"""Show a profile's timeline in Perfetto.

The trace is served to your browser from 127.0.0.1 until Ctrl-C. Nothing is uploaded.
"""

import argparse
import contextlib
import os
import threading
from pathlib import Path
from typing import BinaryIO

from torchprof.cli.messages import say, warnings_as_lines

PORT = 9001  # Perfetto's page may read from this one alone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a profile, a trace, or a folder of ranks")
    parser.add_argument("--perfetto", action="store_true", required=True, help="use Perfetto")


def _open_trace(path: Path) -> BinaryIO:
    import tempfile
    import zipfile

    from torchprof.result import load

    profile = load(path)
    if path.is_file() and not zipfile.is_zipfile(path):  # a trace already, with all its detail
        return path.open("rb")
    with tempfile.TemporaryDirectory(prefix="torchprof-") as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(trace)
        return trace.open("rb")  # nameless from here on, so a kill leaves nothing behind


@warnings_as_lines()
def main(options: argparse.Namespace) -> int:
    import webbrowser

    from torchprof.cli.trace_server import TraceServer

    with _open_trace(Path(options.path)) as trace, TraceServer(trace, PORT) as server:
        say(f"serving the trace until Ctrl-C. From another machine: ssh -L {PORT}:127.0.0.1:{PORT}")
        print(server.perfetto_url, flush=True)
        # Without a display, webbrowser would fill the terminal with a text browser.
        if any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            threading.Thread(
                target=webbrowser.open, args=[server.perfetto_url], daemon=True
            ).start()
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
    return 0
