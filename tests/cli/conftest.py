import json

import pytest

from dcp_inspect.cli import main


@pytest.fixture
def run(capsys):
    """Runs a command, asserts its status, and gives its JSON or else all that it printed."""

    def run(*words, status=0):
        assert main([str(word) for word in words]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run
