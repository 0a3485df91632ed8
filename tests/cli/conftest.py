"""A fixture that runs a command line."""

import shlex

import pytest

from distrag.cli import main


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        try:
            found = main(shlex.split(line))
        except SystemExit as stop:
            found = stop.code
        output = capsys.readouterr()
        assert found == status, output.err
        return output

    return run
