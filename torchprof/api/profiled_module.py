"""ProfiledModule: a module whose every call is a region."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self, cast

from torch import nn

from torchprof.api.memory_profiler import Device, GPUMemoryProfiler
from torchprof.api.regions import check_profiler, get_global_profiler, profile_context
from torchprof.record.modules import Transparent

_CONTAINERS = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: "ProfiledModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return functools.wraps(getattr(nn.Module, name))(method)


class ProfiledModule(Transparent):
    """Records each call as the region `<profile_name>_forward`, and otherwise acts as the module.

    It holds the module's own dictionaries of parameters, buffers and children, so names and state
    are the same with or without it, also inside another model.
    """

    profile_name: str
    _region_name: str
    _region_device: Device
    _profiler: GPUMemoryProfiler | None

    def __new__(cls, module: object = None, *_: Any, **__: Any) -> Self:
        plain = cls is ProfiledModule and isinstance(module, nn.Module)
        module_class: Any = type(module)
        return cast(Self, object.__new__(_with_signature_of(module_class) if plain else cls))

    def __init__(
        self,
        module: nn.Module,
        name: str | None = None,
        device: Device = None,
        profiler: GPUMemoryProfiler | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a torch.nn.Module, not {type(module).__name__}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name is None or a string, not {name!r}")
        check_profiler(profiler)
        vars(self).update({name: getattr(module, name) for name in _CONTAINERS})
        vars(self).update(module=module, _region_device=device, _profiler=profiler)
        self.profile_name = name or type(module).__name__

    @property
    def profiler(self) -> GPUMemoryProfiler:
        return self._profiler or get_global_profiler(self._region_device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with profile_context(self._region_name, self._region_device, self._profiler):
            return self.module(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # the module's own call runs the hooks

    def __getattr__(self, name: str) -> Any:
        if name == "module":  # it is not set yet
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "profile_name":
            vars(self).update(profile_name=value, _region_name=f"{value}_forward")
        elif name == "profiler":
            check_profiler(value)
            vars(self)["_profiler"] = value
        elif name == "forward":  # as accelerate does, around the one that it read from here
            vars(self)["forward"] = value
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.module), "module", "profile_name", "profiler"})

    def __repr__(self) -> str:
        return f"ProfiledModule({self.module!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A profiler belongs to its process, so a pickled module comes back with the global one."""
        return ProfiledModule, (self.module, self.profile_name, self._region_device)

    def __copy__(self) -> Self:
        return type(self)(self.module, self.profile_name, self._region_device, self._profiler)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        module = copy.deepcopy(self.module, memo)
        return type(self)(module, self.profile_name, self._region_device, self._profiler)

    def __bool__(self) -> bool:
        return bool(self.module)

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload, no-any-return]

    def __contains__(self, item: object) -> bool:
        return item in self.module  # type: ignore[operator]

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value  # type: ignore[operator]


@functools.lru_cache(maxsize=256)
def _with_signature_of(module_class: type[nn.Module]) -> type[ProfiledModule]:
    """Trainers read `forward`'s signature, from the class too, to choose the inputs and labels."""

    def forward(self: ProfiledModule, *args: Any, **kwargs: Any) -> Any:
        return ProfiledModule.forward(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # its own limit of recompiles
    original = inspect.getattr_static(module_class, "forward")
    if inspect.isfunction(original):
        vars(forward)["__signature__"] = inspect.signature(original)
    return type("ProfiledModule", (ProfiledModule,), {"forward": forward, "__module__": __name__})


# The module's class may override any method of nn.Module, and a parent calls them on its children.
for _name, _ in inspect.getmembers(nn.Module, inspect.isfunction):
    if not _name.startswith("__") and _name not in ("forward", "_call_impl", "_wrapped_call_impl"):
        setattr(ProfiledModule, _name, _passed_on(_name))
