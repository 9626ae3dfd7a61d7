"""Filling a template and writing the page."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedwin import __version__
from fedwin.files import write_atomically

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: Any) -> None:
    page = _TEMPLATES.get_template(template).render(version=__version__, **values)
    write_atomically(path, page.encode(errors="replace"))
