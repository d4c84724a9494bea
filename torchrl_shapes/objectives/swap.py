"""Makes the subclass that a wrapped object becomes, so that it stays the object and is not put in a box."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import torchrl
from tensordict import is_tensor_collection
from tensordict.nn import dispatch

from .._compat import TENSOR_KEYS, existing

# Called as `hook(self, method, *args, **kwargs)` in place of `method(self, *args, **kwargs)`.
Hook = Callable[..., Any]


def subclass(cls: type, mixins: tuple[type, ...], hooks: Mapping[str, Hook], **attributes: Any) -> type:
    """`cls` under `mixins`, with each hook around the method of its name."""
    hooks = existing(hooks)
    if missing := [name for name in hooks if not callable(getattr(cls, name, None))]:
        raise RuntimeError(
            f"{cls.__name__} of TorchRL {torchrl.__version__} has no {', '.join(missing)}, which wrap "
            "needs to give right results. Install a TorchRL that this version of torchrl_shapes supports."
        )
    methods = {name: around(getattr(cls, name), hook) for name, hook in hooks.items()}
    namespace = {"_plain_class": cls, "__module__": "torchrl_shapes", "__doc__": cls.__doc__}
    name = attributes.get("_plain_class", cls).__name__
    return type(name, (*mixins, cls), namespace | methods | attributes)


def around(method: Any, hook: Hook) -> Any:
    @wraps(method)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(self, method, *args, **kwargs)

    hooked.is_hooked = True  # type: ignore[attr-defined]
    return hooked


def is_torchrls(method: Any) -> bool:
    """Whether TorchRL wrote `method`. A user's may run networks and read entries that we do not know."""
    return (method.__module__ or "").startswith("torchrl.")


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


def dispatching(method: Callable[..., Any]) -> Callable[..., Any]:
    """TensorDict's `dispatch`, which lets `method` take tensors too, but at no cost for a TensorDict."""
    from_tensors = dispatch(method)

    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and "tensordict" in kwargs:  # TensorDict 0.14 refuses the name
            args = (kwargs.pop("tensordict"),)
        return (method if args and is_tensor_collection(args[0]) else from_tensors)(self, *args, **kwargs)

    return call
