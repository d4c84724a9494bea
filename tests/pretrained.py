"""The models from Hugging Face that a page or a notebook loads."""

import re

import pytest


def names(path):
    return set(re.findall(r"HuggingFaceTB/[\w.-]+", path.read_text()))


def fetch(path):
    """Download them, or skip the test if the hub does not serve them."""
    for name in names(path):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        try:
            AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")
