"""The HTML report: one file, with its data, script and styles inside, that makes no request."""

import base64
import hashlib
import html
from importlib.resources import files

import jinja2
import msgspec

from torchprof.data.files import PathLike, replacing
from torchprof.data.snapshot import Snapshot
from torchprof.views.html.content import content

NOTEBOOK_HEIGHT_PX = 720


def _sources(folder: str, suffix: str) -> str:
    found = sorted(files(__name__).joinpath(folder).iterdir(), key=lambda file: file.name)
    return "\n".join(file.read_text("utf-8") for file in found if file.name.endswith(suffix))


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def render(snapshot: Snapshot) -> str:
    # The files only declare things, so their order does not matter.
    script = f'"use strict";\n{_sources("scripts", ".js")}\nmain();\n'
    styles = _sources("styles", ".css")
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return jinja.from_string(files(__name__).joinpath("page.html").read_text("utf-8")).render(
        name=snapshot.run.name,
        # Without a "<", no name can end the element that holds the data.
        data=msgspec.json.encode(content(snapshot), enc_hook=lambda number: number.item())
        .decode()
        .replace("<", "\\u003c"),
        script=script,
        script_hash=_hash(script),
        styles=styles,
        styles_hash=_hash(styles),
    )


def write(snapshot: Snapshot, path: PathLike) -> None:
    page = render(snapshot).encode()
    with replacing(path) as file:
        file.write(page)


def in_frame(snapshot: Snapshot) -> str:
    """For a notebook. The sandbox keeps the page and the notebook out of each other's reach."""
    return (
        f'<div style="height:{NOTEBOOK_HEIGHT_PX}px;resize:vertical;overflow:hidden">'
        '<iframe title="torchprof report" sandbox="allow-scripts" '
        f'style="width:100%;height:100%;border:0" srcdoc="{html.escape(render(snapshot))}">'
        "</iframe></div>"
    )
