"""The library's one error class and one warning class."""

import warnings


class ShapeError(ValueError):
    """An input has no single right reading. The message is `found` and then `fix`.

    Attributes:
        found: what was found.
        fix: how to mend it.
        entry: the name of the entry at fault, or None if no single one is.

    Example:
        >>> import torch
        >>> from torchrl_shapes import MaskedCategorical, ShapeError
        >>> try:
        ...     MaskedCategorical(torch.zeros(12, 4), mask=torch.ones(8, 4))
        ... except ShapeError as error:
        ...     print(error.found)
        mask [8, 4] does not fit logits [12, 4]: their rows differ.
    """

    def __init__(self, found: object = "", *more: object, fix: str = "", entry: str | None = None) -> None:
        self.found, self.fix, self.entry = str(found), fix, entry
        gap = "\n  " if "\n" in self.found + fix else " "
        super().__init__(f"{found}{gap}{fix}" if fix else found, *more)


class ShapeWarning(UserWarning):
    """A batch can be read in two ways, or an unwrapped loss may broadcast an axis that was repaired.

    The result is still computed. Make it an error to find the place that causes it.

    Example:
        >>> import warnings
        >>> import torch
        >>> from torchrl_shapes import MaskedCategorical, ShapeWarning
        >>> logits = torch.zeros(12, 4, requires_grad=True)
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", ShapeWarning)
        ...     dist = MaskedCategorical(logits, mask=torch.ones(12, 1, 4))
        >>> str(caught[0].message)[:58]
        'mask [12, 1, 4] was matched row by row with logits [12, 4]'
    """


def warn(message: str, stacklevel: int = 2) -> None:
    """Give a `ShapeWarning`. `stacklevel` counts from the caller, as in `warnings.warn`."""
    warnings.warn(message, ShapeWarning, stacklevel=stacklevel + 1)
