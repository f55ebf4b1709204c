"""What a person does in a browser."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from axe_playwright_python.sync_playwright import Axe

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


def accessible(page):
    """It must also fit a phone. WARDSUM_SCREENSHOTS names a folder for pictures at both widths."""
    violations = Axe().run(page).response["violations"]
    assert not [(v["id"], v["nodes"][0]["html"]) for v in violations], page.url
    name = re.sub(r"\W", "-", urlsplit(page.url).path)
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        if folder := os.environ.get("WARDSUM_SCREENSHOTS"):
            stem = f"{len([*Path(folder).iterdir()]) // 2:02}{name}-{size['width']}"
            page.screenshot(path=f"{folder}/{stem}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], page.url


def log_in(page, address, name, password):
    page.goto(address)
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    press(page, "Log in")
    return page


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).click()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).first.click()


def download(page, role, name):
    with page.expect_download() as saved:
        page.get_by_role(role, name=name).click()
    return saved.value.path().read_bytes()


def upload(name, content):
    return {"name": name, "mimeType": "text/plain", "buffer": content.encode()}
