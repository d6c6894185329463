import os

import pytest

from tests.viewer.browser import CHROMIUM, chromium, new_page


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        reason = "needs Chromium on PATH (on Debian: apt-get install chromium)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    page = new_page(browser)
    yield page
    page.close()
    assert page.errors == []
