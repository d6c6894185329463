import pytest

from tests.viewer.browser import CHROMIUM, chromium, new_page
from tests.viewer.cases import require


@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "Chromium on PATH (on Debian: apt-get install chromium)")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    page = new_page(browser)
    yield page
    page.close()
    assert page.errors == []
