"""Reads a YAML file, within limits that keep any file quick to read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml

MAX_FILE_BYTES = 256 * 1024
MAX_EXPANDED_CHARACTERS = 1_000_000
MAX_VALUE_CHARACTERS = 1_000
MAX_DEPTH = 32


class ConfigError(ValueError):
    """Nothing can run from this file. The message is the cause, in one line."""


@dataclass
class _Extent:
    """Of a value, with its aliases written out."""

    characters: int = 1
    depth: int = 0


@dataclass
class _Collection:
    anchor: str | None
    is_mapping: bool
    extent: _Extent = field(default_factory=lambda: _Extent(depth=1))
    items: int = 0
    keys: set[str] = field(default_factory=set)


def _at(mark: Any, cause: str) -> ConfigError:
    return ConfigError(f"line {mark.line + 1}: {cause}")


def _syntax_error(error: Any, content: bytes) -> ConfigError:
    """It quotes the line, since the cause is often a tab or another character that is not seen."""
    cause = ", ".join(filter(None, (error.context, error.problem)))
    line = b"".join(content.splitlines()[error.problem_mark.line :][:1]).decode(errors="replace")
    quote = f", in {line[:60]!r}" if line and "\0" not in line else ""
    return _at(error.problem_mark, f"it is not valid YAML: {cause}{quote}")


def _check_scalar(event: yaml.ScalarEvent, parent: _Collection) -> None:
    if len(event.value) > MAX_VALUE_CHARACTERS:
        raise _at(event.start_mark, f"a value is longer than {MAX_VALUE_CHARACTERS:,} characters")
    if parent.is_mapping and parent.items % 2 == 0:
        if event.value in parent.keys:  # the loader would drop the first without a word
            raise _at(event.start_mark, f"the key {event.value!r} is given twice")
        parent.keys.add(event.value)


def _check(content: bytes) -> None:
    """From the parser's events, before anything is built: the loader recurses, and copies what
    is merged."""
    stack = [_Collection(None, is_mapping=False)]
    anchored: dict[str | None, _Extent] = {}
    for event in yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > MAX_DEPTH:
                raise _at(event.start_mark, f"it is nested deeper than {MAX_DEPTH} levels")
            stack.append(_Collection(event.anchor, isinstance(event, yaml.MappingStartEvent)))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            extent = anchored[ended.anchor] = ended.extent
        elif isinstance(event, yaml.ScalarEvent):
            _check_scalar(event, stack[-1])
            extent = anchored[event.anchor] = _Extent(1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise _at(event.start_mark, f"no value &{event.anchor} ends before its alias")
            extent = anchored[event.anchor]
        else:
            continue
        parent = stack[-1]
        parent.items += 1
        parent.extent.characters += extent.characters
        parent.extent.depth = max(parent.extent.depth, extent.depth + 1)
        if extent.depth > MAX_DEPTH:
            raise _at(event.start_mark, f"its aliases nest deeper than {MAX_DEPTH} levels")
        if parent.extent.characters > MAX_EXPANDED_CHARACTERS:
            raise _at(
                event.start_mark,
                f"its aliases expand to more than {MAX_EXPANDED_CHARACTERS:,} characters",
            )


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(error.strerror or str(error)) from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
    try:
        _check(content)
        return msgspec.yaml.decode(content)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, content) from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"it is not UTF-8 or UTF-16 text: {error.reason} at byte {error.position}"
        ) from None
    except Exception as error:  # a mistyped tag or date raises nearly anything in PyYAML
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise ConfigError(f"it is not valid YAML: {cause}") from None
