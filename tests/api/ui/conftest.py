"""Headless Chromium. A screenshot is left in each test's temporary folder."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.data import SMOL
from tests.support.scripted_engine import make_service, serving


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # Chromium's sandbox refuses to start as root.
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.getuid() != 0)


@pytest.fixture
def page(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(60_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    yield page
    page.screenshot(path=tmp_path / "end.png")
    page.close()
    # A violation of the page's CSP would be among them. Tests ask for errors, and stop servers.
    assert [f for f in faults if not re.search(r"status of (40|413|503)|net::ERR_", f)] == []


@pytest.fixture(scope="module")
def url(smol):
    with serving(make_service(smol, served_model_name=(SMOL,))) as base:
        yield base
