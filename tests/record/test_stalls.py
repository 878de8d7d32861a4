import gc
import pickle
import traceback

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import MIB, by, nonzero, read_trace, spans
from torchprof import Profiler, load


def test_a_collection_is_in_its_step_and_in_the_trace_but_in_no_row(tmp_path):
    callbacks = list(gc.callbacks)
    gc.disable()
    try:
        with Profiler() as profiler:
            for collects in (False, True, False):
                torch.ones(1)
                if collects:
                    gc.collect(0)
                profiler.step()
    finally:
        gc.enable()
    assert gc.callbacks == callbacks
    assert (profiler.profile._snapshot.steps["gc_ns"] > 0).tolist() == [False, True, False]
    profiler.export_chrome_trace(tmp_path / "trace.json")
    again = load(tmp_path / "trace.json")
    again.export_chrome_trace(tmp_path / "again.json")
    for name in ("trace.json", "again.json"):
        stalls = spans(read_trace(tmp_path / name), "stall")
        assert [event["name"] for event in stalls] == ["garbage collection"]
    assert by(again, "region", "op") == by(profiler.profile, "region", "op")


def test_loaders_have_rows_of_their_own_and_are_left_as_they_were():
    before = DataLoader.__iter__
    first, second = DataLoader(range(6), 2), DataLoader([torch.ones(1)])
    with Profiler() as profiler:
        assert [batch.tolist() for batch in first] == [[0, 1], [2, 3], [4, 5]]
        assert len(list(pickle.loads(pickle.dumps(second)))) == 1
    assert DataLoader.__iter__ is before
    calls = by(profiler.profile, "op", phase="data")
    options = "num_workers=0, persistent_workers=False, pin_memory=False"
    assert calls[f"DataLoader#first range, {options}"] == 1
    assert calls[f"DataLoader#next range, {options}"] == 3  # the last one ends the epoch
    assert calls[f"DataLoader#start list, {options}"] == 1


def test_a_datasets_error_comes_through_with_no_frame_of_ours():
    with Profiler(), pytest.raises(ZeroDivisionError) as raised:
        list(DataLoader([0], collate_fn=lambda batch: 1 / batch[0]))
    assert not any("stalls.py" in frame.filename for frame in traceback.extract_tb(raised.tb)[1:-1])


def test_activations_are_what_backward_frees():
    model, batch = nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(4096, 64)
    with Profiler() as profiler:
        output = model(batch)
        output.sum().backward()
        del output
    held = by(profiler.profile, "module", "memory_kind", figure="bytes_at_peak")
    assert held["Sequential.0", "activations"] == held["Sequential.1", "outputs"] == MIB
    assert ("Sequential.1", "activations") not in nonzero(held)
