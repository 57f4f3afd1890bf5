"""Fixtures of the NumPy interface's tests."""

import pytest


@pytest.fixture
def device(backend):
    return backend.layer("gru", 1, 1).config["device"]
