"""Opening a page in a real browser."""

import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest

MARKUP = "<img src=x onerror=document.title=1>&lt;"  # as a name, it must come back as text


class Opened(HTMLParser):
    """A page as the browser holds it after loading: its `text`, and its `elements` as (tag, attributes)."""

    def __init__(self, document):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(document)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def open_page(path, *flags):
    """Load a file in Chromium, which can resolve no host. No script may fail, and no name become markup."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={profile}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
        command += ["--enable-logging=stderr", *flags, "--dump-dom", path.absolute().as_uri()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "Uncaught" not in result.stderr, result.stderr
    page = Opened(result.stdout)
    assert not any("onerror" in attributes for _, attributes in page.elements)
    assert not any(str(attributes.get("src")).startswith("http") for _, attributes in page.elements)
    return page
