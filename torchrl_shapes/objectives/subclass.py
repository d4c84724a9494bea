"""What pickles of wrapped objects import. They name `_revive`, which must keep its name and module."""

from functools import cache, singledispatch
from typing import Any

from .._compat import require_wrappable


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
