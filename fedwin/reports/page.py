"""A page is a list of sections of plain data. It is written as one HTML file, which requests nothing."""

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedwin import __version__
from fedwin.files import write_atomically
from fedwin.reports.table import Cell, Table, shown

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@functools.cache
def _script() -> dict[str, str]:
    """Return a live page's script, and the hash by which the page allows that one and no other."""
    text = _TEMPLATES.get_template("live.js").render()
    return {"text": text, "sha256": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


@dataclass(frozen=True)
class Example:
    """An image that the model got wrong. Its caption is `truth` and then, in bold, `outcome`."""

    picture: str
    path: str
    truth: str
    outcome: str
    kind: str = "image"  # or "overlay" or "slices", which are wider


@dataclass(frozen=True)
class Section:
    """A part of a page. It is left out if it has nothing to show but its title, warning and note."""

    title: str = ""
    text: str = ""
    table: Table | None = None
    picture: str | None = None  # a data URI
    matrices: Sequence[Table] = ()  # of `Shaded` cells, side by side
    examples: Sequence[Example] = ()
    keys: Mapping[str, object] = field(default_factory=dict)
    parts: Sequence["Section"] = ()  # the reader can fold each under its title
    warning: str = ""
    note: str = ""
    wide: bool = False  # of its picture
    folded: bool = False  # at first, as a part
    prose: bool = False  # its table holds sentences, which wrap

    def __bool__(self) -> bool:
        return any(
            [self.text, self.table, self.picture, self.matrices, self.examples, self.keys, *self.parts]
        )


@dataclass(frozen=True)
class Live:
    """It makes a page load itself again, and say so if nothing has rewritten it when something should."""

    written: float  # seconds since 1970
    stale_after: float | None  # seconds; None if the writer has ended
    reload_for: float | None = None  # seconds from `written`; None is for ever


@dataclass(frozen=True)
class Page:
    """From the top it shows `concerns` in bold, `headline`, `facts`, `notes`, `verdict` and `sections`."""

    title: str
    facts: Mapping[str, object]
    sections: Sequence[Section | Table | None]
    notes: Sequence[str] = ()
    concerns: Sequence[str] = ()
    headline: Mapping[str, Cell] = field(default_factory=dict)
    verdict: Sequence[str] = ()
    synthetic: bool = False
    live: Live | None = None

    def write(self, path: Path, layout: str = "page.html", **more: object) -> None:
        """Write the page. Another `layout` extends the usual one, and is given `more`."""
        sections = [self._section_of(one) if isinstance(one, Table) else one for one in self.sections if one]
        template = _TEMPLATES.get_template(layout)
        text = template.render(
            page=self, sections=sections, shown=shown, version=__version__, script=_script(), **more
        )
        write_atomically(path, text.encode(errors="replace"))

    def _section_of(self, table: Table) -> Section:
        return Section(replace(table, synthetic=self.synthetic).heading, table=table, note=table.note)
