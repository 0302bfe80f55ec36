"""Opens a page in a real browser."""

import contextlib
import shutil

from opgraft.common.extras import Unavailable


def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        raise Unavailable("the tests of pages need Chromium: apt install chromium")
    return program


@contextlib.contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium())
