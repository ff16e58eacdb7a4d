import pytest

from tests.page.browser import chromium


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def tab(browser):
    """The browser at a desktop's size. A script's error or a CSP violation fails the test."""
    browser.emulate()
    yield browser
    browser.run("location.protocol === 'http:' && sessionStorage.clear()")
    browser.call("Page.navigate", url="about:blank")
    problems, browser.problems, browser.requests = browser.problems, [], []
    assert not problems
