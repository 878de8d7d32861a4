import json
import socket
import threading
import webbrowser
from http.client import HTTPConnection

import pytest

import torchprof.cli.open
from tests.cli.support import cli, refusal
from tests.support import spans
from torchprof.cli.trace_server import TraceServer


@pytest.fixture(autouse=True)
def _no_browser(monkeypatch):
    monkeypatch.setattr(webbrowser, "open", lambda url: None)


def ask(server, path, method="GET"):
    handling = threading.Thread(target=server.handle_request)
    handling.start()
    connection = HTTPConnection("127.0.0.1", server.server_port, timeout=30)
    connection.request(method, path)
    response = connection.getresponse()
    body = response.read()
    connection.close()
    handling.join()
    return response, body


def test_it_serves_one_file_on_loopback_until_ctrl_c(saved, capsys, monkeypatch):
    addresses = []

    def visit(server):
        assert server.socket.getsockname()[0] == "127.0.0.1"
        for _ in range(2):
            response, body = ask(server, server.trace_path)
            names = [event["name"] for event in spans(json.loads(body), "cpu_op")]
            assert names.count("aten::addmm") == 5 * 2
        assert response.getheader("Access-Control-Allow-Origin") == "https://ui.perfetto.dev"
        for other in ("/", "/trace.json", f"/{saved.name}", f"{server.trace_path}/../{saved.name}"):
            assert ask(server, other)[0].status == 404
        assert ask(server, server.trace_path, "PUT")[0].status == 501
        addresses.append(f"http://127.0.0.1:{server.server_port}{server.trace_path}")
        raise KeyboardInterrupt

    monkeypatch.chdir(saved.parent)
    monkeypatch.setattr(torchprof.cli.open, "PORT", 0)
    monkeypatch.setattr(TraceServer, "serve_forever", visit)
    printed = cli(capsys, "open", saved, "--perfetto").out
    assert printed == f"https://ui.perfetto.dev/#!/?url={addresses[0]}\n"


def test_a_taken_port(saved, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(torchprof.cli.open, "PORT", taken.getsockname()[1])
        assert "already in use" in refusal(capsys, "open", saved, "--perfetto")
