"""Serves one trace to Perfetto's page, on 127.0.0.1."""

import contextlib
import os
import secrets
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import BinaryIO

PERFETTO = "https://ui.perfetto.dev"
CHUNK_BYTES = 1 << 20


class TraceServer(ThreadingHTTPServer):
    def __init__(self, trace: BinaryIO, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise OSError(
                f"cannot listen on 127.0.0.1:{port} ({error.strerror}), the only port that "
                "Perfetto reads from; stop what uses it, or export --format chrome"
            ) from None
        self.trace = trace
        # Other users of the machine, and other pages in the browser, can reach the port too.
        self.trace_path = f"/{secrets.token_hex(16)}/trace.json"
        trace_url = f"http://127.0.0.1:{self.server_port}{self.trace_path}"
        self.perfetto_url = f"{PERFETTO}/#!/?url={trace_url}"


class _Handler(BaseHTTPRequestHandler):
    server: TraceServer

    def do_GET(self) -> None:
        if self.path != self.server.trace_path:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        descriptor = self.server.trace.fileno()
        size = os.fstat(descriptor).st_size
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(size))
        self.send_header("Access-Control-Allow-Origin", PERFETTO)
        self.send_header("Cache-Control", "no-store")
        with contextlib.suppress(ConnectionError):  # the tab was closed
            self.end_headers()
            for offset in range(0, size, CHUNK_BYTES):
                self.wfile.write(os.pread(descriptor, CHUNK_BYTES, offset))

    def log_message(self, format: str, *args: object) -> None:
        pass
