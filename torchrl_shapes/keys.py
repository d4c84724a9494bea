"""Keys of TensorDict entries."""

from tensordict import NestedKey, unravel_key

PADDING = ("collector", "mask")


def label(key: NestedKey) -> str:
    """`key` as messages show it."""
    return key if isinstance(key, str) else repr(tuple(key))


def join(*parts: NestedKey) -> NestedKey:
    return unravel_key(parts)


def parts(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def suffixed(key: NestedKey, suffix: str) -> NestedKey:
    return key + suffix if isinstance(key, str) else (*key[:-1], key[-1] + suffix)
