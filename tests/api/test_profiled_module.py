import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from tests.support import by, small_model
from torchprof import GPUMemoryProfiler, ProfiledModule, Profiler

BATCH = torch.ones(8, 32)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = small_model(), 2
        self.register_buffer("offset", torch.ones(1))

    def forward(self, values, *, extra=0):
        return self.net(values) * self.scale + self.offset + extra

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


@pytest.fixture
def profiler():
    with GPUMemoryProfiler("cpu") as made:
        yield made


def test_each_call_is_a_region_and_no_path_shows_the_wrapper(profiler):
    model = Scaled()
    wanted = model(BATCH, extra=1)
    model.net = ProfiledModule(model.net, "inner", profiler=profiler)
    wrapped = ProfiledModule(model, profiler=profiler)
    with Profiler() as recording:
        assert torch.equal(wrapped(BATCH, extra=1), wanted)
        wrapped.forward(BATCH)
    assert [r.function_name for r in profiler.results] == ["inner_forward", "Scaled_forward"] * 2
    assert {path: n for path, n in by(recording.profile, "module").items() if path} == {
        f"Scaled{path}": 2 for path in ("", ".net", ".net.0", ".net.1", ".net.2")
    }
    assert (wrapped.module, wrapped.profile_name, wrapped.profiler) == (model, "Scaled", profiler)


def test_state_and_names_are_the_bare_modules_also_when_nested():
    bare = nn.Sequential(Scaled())
    nested = nn.Sequential(ProfiledModule(ProfiledModule(Scaled())))
    for model in (nested, ProfiledModule(nested)):
        assert list(model.state_dict()) == list(bare.state_dict())
        assert list(dict(model.named_parameters())) == list(dict(bare.named_parameters()))
        bare[0].scale += 1
        model.load_state_dict(bare.state_dict())
        assert torch.equal(model[0].module.module(BATCH), bare(BATCH))
    assert not nested.eval()[0].module.module.training
    assert nested.double()[0].offset.dtype == torch.float64


def test_attributes_indexing_hooks_and_signature_pass_through(profiler):
    model = Scaled()
    wrapped, seen = ProfiledModule(model, profiler=profiler), []
    wrapped.scale, wrapped.added = 5, nn.Linear(1, 1)
    assert (model.scale, wrapped.scale, "added.bias" in model.state_dict()) == (5, 5, True)
    assert inspect.signature(wrapped.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(wrapped).forward) == inspect.signature(Scaled.forward)
    assert wrapped.eval() is wrapped
    wrapped.register_forward_hook(lambda *_: seen.append("hook"))
    former = wrapped.forward
    wrapped.forward = lambda *args: seen.append("patch") or former(*args)
    wrapped(BATCH)
    assert (seen, len(profiler.results)) == (["patch", "hook"], 1)
    layers = ProfiledModule(model.net)
    assert (len(layers), layers[0], list(layers)) == (3, model.net[0], list(model.net))
    with pytest.raises(AttributeError, match="absent"):
        _ = wrapped.absent


def test_copies_and_pickles(profiler):
    wrapped = ProfiledModule(Scaled(), "name", profiler=profiler)
    for clone in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert (isinstance(clone, ProfiledModule), clone.profile_name) == (True, "name")
        assert clone.module is not wrapped.module
        assert torch.equal(clone.module(BATCH), wrapped(BATCH))
    assert copy.deepcopy(wrapped).profiler is profiler
