"""For a conftest.py or a test module: `pytest_plugins = ["core_hooks.testing.fixtures"]`."""

from collections.abc import Iterator

import pytest

from core_hooks.testing.conformance import Conformance

__all__ = ["conformance"]


@pytest.fixture(scope="session")
def conformance() -> Iterator[Conformance]:
    """The checks, sharing one import of Bridge."""
    with Conformance() as kit:
        yield kit
