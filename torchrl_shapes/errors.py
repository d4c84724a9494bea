"""The library's one error class and one warning class."""


class ShapeError(ValueError):
    """An input has no single right reading. The message names the entry, what was found and the fix."""


class ShapeWarning(UserWarning):
    """A distribution repaired a size-1 axis that an unwrapped loss may still broadcast."""
