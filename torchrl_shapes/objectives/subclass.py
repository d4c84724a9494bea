"""Makes the subclass that a wrapped object becomes, so that it stays the object and is not put in a box.

Pickles of wrapped objects name `_revive`, which must keep its name and module.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, singledispatch, wraps
from typing import Any, TypeVar

import torchrl
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModuleBase, dispatch

from .._private import TENSOR_KEYS
from .._versions import require_wrappable


class Wrapped:
    """The base of everything that `wrap` returns."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = vars(type(self)).get("_plain_class")
        if plain is None:
            return super().__reduce_ex__(protocol)
        return _revive, (plain,), self.__getstate__()  # type: ignore[attr-defined, unused-ignore]


@singledispatch
def builder(cls: Any) -> type:
    """Losses and estimators each register the function that builds their wrapped classes."""
    raise TypeError(f"{cls.__name__} cannot be wrapped.")


@cache
def wrapped_class(cls: type) -> type:
    require_wrappable(cls)
    return builder.dispatch(cls)(cls)


def _revive(plain: type) -> Any:
    return object.__new__(wrapped_class(plain))


# Called as `hook(self, method, *args, **kwargs)` in place of `method(self, *args, **kwargs)`.
Hook = Callable[..., Any]
_Method = TypeVar("_Method")


def subclass(cls: type, mixins: tuple[type, ...], hooks: Mapping[str, Hook], **attributes: Any) -> type:
    """`cls` under `mixins`, with each hook around the method of its name."""
    if missing := [name for name in hooks if not callable(getattr(cls, name, None))]:
        raise RuntimeError(
            f"{cls.__name__} of TorchRL {torchrl.__version__} has no {', '.join(missing)}, which wrap "
            "needs to give right results. Install a TorchRL that this version of torchrl_shapes supports."
        )
    methods = {name: around(getattr(cls, name), hook) for name, hook in hooks.items()}
    namespace = {"_plain_class": cls, "__module__": "torchrl_shapes", "__doc__": cls.__doc__}
    name = attributes.get("_plain_class", cls).__name__
    return type(name, (*mixins, cls), namespace | methods | attributes)


def beneath(cls: type, base: type, *mixins: type, **methods: object) -> type:
    """`cls`, with `mixins` and `methods` just above its base class `base`, where `super()` reaches them."""
    below = type(base.__name__, (*mixins, base), methods)
    return below if cls is base else type(cls.__name__, (cls, below), {})


def around(method: Callable[..., Any], hook: Hook) -> Any:
    @wraps(method)
    def hooked(self: Any, *args: object, **kwargs: object) -> Any:
        return hook(self, method, *args, **kwargs)

    return ours(hooked)


def ours(method: _Method) -> _Method:
    """Marks a method that aligns its own batch, and so needs no hook."""
    method.is_hooked = True  # type: ignore[attr-defined]
    return method


def is_torchrls(method: Callable[..., Any]) -> bool:
    """Whether TorchRL wrote `method`. A user's may run networks and read entries that we do not know."""
    return (method.__module__ or "").startswith("torchrl.")


def finds_order(module: object) -> bool:
    return vars(module).get("_shapes_find_order", True)


def has_users_code(cls: type) -> bool:
    """Whether the wrapped class `cls` is more than TorchRL's own."""
    return not (is_torchrls(cls._plain_class) and cls.__module__.startswith("torchrl_shapes"))  # type: ignore[attr-defined]


def shallow_copy(
    module: TensorDictModuleBase, keys: Mapping[str, Any] | None = None, /, **attributes: Any
) -> Any:
    """A second object over the same attributes, with some of them and of its `tensor_keys` replaced."""
    other = object.__new__(type(module))
    vars(other).update(vars(module))
    if keys:
        attributes[TENSOR_KEYS] = replace(module.tensor_keys, **keys)
    for name, value in attributes.items():
        object.__setattr__(other, name, value)
    return other


def dispatching(method: Callable[..., Any]) -> Callable[..., Any]:
    """TensorDict's `dispatch`, which lets `method` take tensors too, but at no cost for a TensorDict."""
    from_tensors = dispatch(method)

    @wraps(method)
    def call(self: Any, *args: object, **kwargs: object) -> Any:
        if not args and "tensordict" in kwargs:  # TensorDict 0.14 refuses the name
            args = (kwargs.pop("tensordict"),)
        return (method if args and is_tensor_collection(args[0]) else from_tensors)(self, *args, **kwargs)

    return call
