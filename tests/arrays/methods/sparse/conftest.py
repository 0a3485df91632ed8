"""Fixtures for the tests of sparse methods."""

import pytest

from tests.matrices import matrix


@pytest.fixture
def sample(form):
    """Return a function that gives a seeded matrix twice: in the test's `form`, and as SciPy's."""

    def make(shape="plain", dtype="float32"):
        source = matrix(shape, dtype)
        return form(source), source

    return make
