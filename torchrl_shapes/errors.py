"""The library's one error class and one warning class."""


class ShapeError(ValueError):
    """An input has no single right reading. The message is `found` and then `fix`.

    Attributes:
        found: what was found.
        fix: how to mend it.
        entry: the name of the entry at fault, or None if no single one is.
    """

    def __init__(self, found: object = "", *more: object, fix: str = "", entry: str | None = None) -> None:
        self.found, self.fix, self.entry = str(found), fix, entry
        gap = "\n  " if "\n" in self.found + fix else " "
        super().__init__(f"{found}{gap}{fix}" if fix else found, *more)


class ShapeWarning(UserWarning):
    """An input has two honest readings, or an unwrapped loss may broadcast an axis that was repaired."""
