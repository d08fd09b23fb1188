from functools import cache
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def nano_folder(megaplug, tmp_path_factory):
    """A toy Nemotron as a Hugging Face folder."""
    folder = tmp_path_factory.mktemp("nano") / "model"
    megaplug.call(Path(__file__).with_name("nano_models.py"), "save", folder=str(folder))
    return folder


@pytest.fixture(scope="session")
def shown(megaplug):
    """`megaplug show`, run once for each command line."""
    return cache(megaplug.show)
