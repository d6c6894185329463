from itertools import count

import pytest

from dcp_inspect import testing


@pytest.fixture(scope="session")
def step10(tmp_path_factory):
    """Four ranks' model and Adam state. Tests only read it."""
    return testing.healthy(tmp_path_factory.mktemp("run") / "step10", step=10)


@pytest.fixture(scope="session")
def step20(step10):
    return testing.healthy(step10.with_name("step20"), step=20)


@pytest.fixture
def new(tmp_path):
    """Gives a new path at each call."""
    numbers = count()
    return lambda: tmp_path / f"copy{next(numbers)}"
