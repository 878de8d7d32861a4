"""Damages a .tprof file or a trace in ways that get past its zip and its JSON."""

import base64
import json
import re
import zipfile
from collections import defaultdict

import numpy as np

from torchprof.data.timeline import EVENT

POWERS = (8, 16, 20, 31, 32, 40, 48, 53, 56, 59, 60, 61, 62, 63, 64)
TEXTS = (
    *("", " ", "\0", "\n", "\x1b[2J", "[/]", "</script>", "{0}%s", "=1+1", "(other)", "é😀", "."),
    *("[[", "[[0, 0], [0, 0]]", "[[]]", f"[[{'9' * 400}, 3], [3, {'9' * 30}]]", "x" * 20_000),
    *("aten::mm", "aten::convolution", "aten::softmax", "cudaStreamSynchronize", "activations"),
    *("ProfilerStep#0", "ProfilerStep#99999999999999999999", "Optimizer.step#Adam.step"),
)
ROWS_AS_TEXT = "_rows"  # such fields hold integers in base64


def number_near(chance, old):
    power = 1 << chance.choice(POWERS)
    near = [old + 1, old - 1, -old, 2 * old, old // 2, 1000 * old]
    far = [power, power - 1, -power, old + power]
    return chance.choice([0, 0, 0, 1, 1, 2, -1, chance.randrange(12), *near, *far])


def _changed_array(chance, array):
    """Of a NumPy type, which cuts what does not fit."""
    array = array.copy()
    if len(array):
        first = chance.randrange(len(array))
        value = np.array(number_near(chance, int(array[first])) % (1 << 64), np.uint64)
        chosen = slice(first, chance.choice([first + 1, None]), chance.choice([1, 1, 7]))
        array[chance.choice([chosen, chosen, slice(None)])] = value.astype(array.dtype)
    return array


def _changed_text(chance, key, text, texts):
    if str(key).endswith(ROWS_AS_TEXT) and re.fullmatch(r"([\w+/=]{4})+", text, re.ASCII):
        raw = base64.b64decode(text)
        rows = _changed_array(chance, np.frombuffer(raw, np.int64, len(raw) // 8))
        return base64.b64encode(rows.tobytes()).decode()
    numbers = re.sub(r"\d{1,18}", lambda found: str(number_near(chance, int(found[0]))), text)
    return chance.choice(
        [chance.choice(TEXTS), chance.choice(texts), numbers, numbers, text[: len(text) // 2]]
    )


def _resized(chance, items):
    cut = chance.randint(0, len(items))
    return chance.choice(
        [
            lambda items: [],
            lambda items: items[:1],
            lambda items: items[:cut],
            lambda items: items[cut:],
            lambda items: items[:cut] + items[cut + 1 :],
            lambda items: items + items,
            lambda items: items[::-1],
        ]
    )


def _changed_object(chance, fields):
    if all(isinstance(column, list) for column in fields.values()) and chance.random() < 0.7:
        resize = _resized(chance, next(iter(fields.values()), []))  # a table stays one
        return {name: resize(column) for name, column in fields.items()}
    chosen = chance.choice([*fields])
    name = chance.choice([None, str(number_near(chance, 1)), chance.choice(TEXTS)])
    others = {key: value for key, value in fields.items() if key != chosen}
    return chance.choice([{}, others, others | {name: fields[chosen]}])


def _changed(chance, key, value, texts):
    if chance.random() < 0.05:
        return chance.choice([None, True, 0, 1.5, 1e308, -1e308, 10**400, "1", [], {}, [[0]]])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return number_near(chance, value)
    if isinstance(value, str):
        return _changed_text(chance, key, value, texts)
    if isinstance(value, dict) and value:
        return _changed_object(chance, value)
    if isinstance(value, list) and value:
        if isinstance(value[0], int) and chance.random() < 0.8:
            return [number_near(chance, value[0])] * len(value)
        return _resized(chance, value)(value)
    return chance.choice([None, 0, 1, 2**40])


def _places(value, path, found):
    """By path, without the indices: a field of which there is one is hit as often as a column."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        inner = f"{path}.{key}" if isinstance(value, dict) else f"{path}[]"
        found[inner].append((value, key))
        if isinstance(item, dict | list):
            _places(item, inner, found)
    return found


def change_document(chance, document):
    """In place. Returns what was changed."""
    places = _places(document, "", defaultdict(list))
    texts = [text for same in places.values() for o, k in same if isinstance(text := o[k], str)]
    path = chance.choice([*places, *[".strings[]"] * 10 * (".strings[]" in places)])
    same = places[path]
    for owner, key in same if chance.random() < 0.3 else [chance.choice(same)]:
        owner[key] = _changed(chance, key, owner[key], texts or [""])
        if len(same) > 50 and chance.random() < 0.1:
            break
    return f"{path} = {owner[key]!r:.30}"


def _change_block(chance, block):
    count, name = len(block) // EVENT.itemsize, chance.choice(EVENT.names)
    start = count * EVENT.fields[name][1]
    column = _changed_array(chance, np.frombuffer(block, EVENT[name], count, start))
    return block[:start] + column.tobytes() + block[start + column.nbytes :], f"timeline {name}"


def damage(chance, path):
    """In place. Returns what was changed."""
    if not zipfile.is_zipfile(path):
        document = json.loads(path.read_text())
        change = change_document(chance, document)
        path.write_text(json.dumps(document))
        return change
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    blocks = [name for name in members if name.endswith(".bin")]
    if blocks and chance.random() < 0.2:
        name = chance.choice(blocks)
        members[name], change = _change_block(chance, members[name])
    else:
        document = json.loads(members["profile.json"])
        change = change_document(chance, document)
        members["profile.json"] = json.dumps(document)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return change
