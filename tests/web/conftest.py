"""One server and one browser for all the page's tests."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from benchmarks.browser import CHROMIUM, launch_chromium, serve_page

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def opener(tmp_path_factory):
    """Create a fake browser that records the URL that it is given."""
    program = tmp_path_factory.mktemp("opener") / "browser"
    program.write_text('#!/bin/sh\necho "$1" > "$0.txt"\n')
    program.chmod(0o755)
    return program


@pytest.fixture(scope="package")
def server(opener):
    with serve_page(opener=opener) as started:
        yield started


@pytest.fixture
def address(server):
    return server[0]


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("The page's tests need Chromium on the PATH, or its path in the variable CHROMIUM.")
    with launch_chromium() as started:
        yield started


@pytest.fixture(scope="package")
def window(browser, server):
    return browser.new_context(base_url=server[0])


@pytest.fixture
def page(window):
    """Yield a tab, which must raise no error and request nothing from another host."""
    tab, errors, hosts = window.new_page(), [], set()
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield tab
    assert (errors, hosts - {None}, tab.get_by_text("Internal error").count()) == ([], {"127.0.0.1"}, 0)
    tab.close()
