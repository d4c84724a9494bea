from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """These tests play illegal actions on purpose, for `check` to find."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings("ignore:The mask forbids.*played all the same"))
