"""The library's one error class and one warning class."""


class ShapeError(ValueError):
    """An input has no single right reading. The message names the entry, what was found and the fix."""


class ShapeWarning(UserWarning):
    """An input has two honest readings, or an unwrapped loss may broadcast an axis that was repaired."""
