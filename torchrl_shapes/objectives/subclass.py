"""Makes the subclass that a wrapped object becomes, so that it stays the object and is not put in a box."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

from .._upstream import TENSOR_KEYS

# Called as `hook(self, method, *args, **kwargs)` in place of `method(self, *args, **kwargs)`.
Hook = Callable[..., Any]


class Wrapped:
    """The base of everything that `wrap` returns."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = vars(type(self)).get("_plain_class")
        if plain is None:
            return super().__reduce_ex__(protocol)
        return _revive, (plain,), self.__getstate__()  # type: ignore[attr-defined, unused-ignore]


def _revive(plain: type) -> Any:
    """Pickles of wrapped objects name this function: it must keep its name and module."""
    from .wrapping import wrapped_class

    return object.__new__(wrapped_class(plain))


def subclass(cls: type, mixin: type | None, hooks: Mapping[str, Hook], **attributes: Any) -> type:
    """`cls` under `mixin`, with each hook around the method of its name, if `cls` has one."""
    methods = {name: around(getattr(cls, name), hook) for name, hook in hooks.items() if hasattr(cls, name)}
    namespace = {"_plain_class": cls, "__module__": "torchrl_shapes", "__doc__": cls.__doc__}
    name = attributes.get("_plain_class", cls).__name__
    return type(name, (mixin, cls) if mixin else (cls,), namespace | methods | attributes)


def around(method: Any, hook: Hook) -> Any:
    @wraps(method)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(self, method, *args, **kwargs)

    hooked.is_hooked = True  # type: ignore[attr-defined]
    return hooked


def twin(module: Any, keys: Mapping[str, Any] | None = None, /, **attributes: Any) -> Any:
    """A second object over the same attributes, with some of them and of its `tensor_keys` replaced."""
    names = module.tensor_keys  # made on first use
    other = object.__new__(type(module))
    vars(other).update(vars(module))
    if keys:
        attributes[TENSOR_KEYS] = replace(names, **keys)
    for name, value in attributes.items():
        object.__setattr__(other, name, value)
    return other
