"""Show what would be trained on, and the problems that spoil studies.

  python -m fedwin.check data.path=DIR
  python -m fedwin.check data.path=DIR format=json out=sheet.png
  python -m fedwin.check kit=KITS/server          ask the hospitals' nodes, which withhold small counts

Decodes every image, and draws a contact sheet (in the cache folder, unless out= names a file).
Problems do not change the exit status unless strict=true.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Literal

from rich import box
from rich.table import Column, Table

from fedwin.cli import console, run_command, show_progress
from fedwin.cli.command import as_service
from fedwin.configs.command_schema import address_problems
from fedwin.configs.schema import DataKeys
from fedwin.configs.typed import Count, NonNegative
from fedwin.errors import MOST_PROBLEMS_SHOWN
from fedwin.loading import importing

if TYPE_CHECKING:
    from fedwin.workflows.check import CheckReport, NodesReport

_CLASSES_A_TABLE = 5


@dataclass
class CheckConfig(DataKeys):
    held_out: list[str] = field(default_factory=list)
    """Sites that will take no part."""
    num_clients: Count | None = None
    """With `data.partition`, the number of sites to deal to."""
    format: Literal["text", "json"] = "text"
    """`json` prints the sites and the problems, and nothing else."""
    out: str | None = None
    """The contact sheet's file, which shows patients' images. Unset, it goes to the cache."""
    strict: bool = False
    """Exit with status 1 on any problem."""
    kit: str | None = None
    """The server's kit, to ask the hospitals' nodes in place of reading `data.path`."""
    listen: str | None = None
    """With `kit`, the `HOST:PORT` to bind, as in `fedwin serve`."""
    wait: NonNegative = 30.0
    """With `kit`, the seconds to wait for every node. After that, the connected ones are asked."""

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from address_problems("listen", self.listen)
        if self.kit and (self.data.path or self.out):
            yield "kit= asks the nodes, which send no image: leave out data.path= and out="
        if self.listen and not self.kit:
            yield "listen= needs kit="
        if bool(self.data.partition) != bool(self.num_clients):
            yield "data.partition and num_clients go together here: give both, or neither"


def _shown(text: str) -> str:
    """Escape control characters, and bytes of a file's name that are no text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _commonest(counts: dict[str, int]) -> str:
    lines = [f"{name} ({count})" if len(counts) > 1 else name for name, count in list(counts.items())[:3]]
    return "\n".join([*lines, f"and {len(counts) - 3} more"] if len(counts) > 3 else lines)


def _table(headings: list[str], rows: list[list[str]], numbers: int) -> Table:
    """The site's name, then `numbers` columns of numbers, then text."""
    columns = [
        Column(heading, justify="right" if 0 < place <= numbers else "left", overflow="fold")
        for place, heading in enumerate(headings)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for name, *cells in rows:
        table.add_row(_shown(name), *cells)
    return table


def _print_classes(sites: Mapping[str, Mapping[str, int | None]]) -> None:
    from fedwin.data import merge_classes

    classes = merge_classes(list(counts) for counts in sites.values())
    for start in range(0, len(classes), _CLASSES_A_TABLE):
        some = classes[start : start + _CLASSES_A_TABLE]
        rows = [[name, *(_count(counts.get(label, "-")) for label in some)] for name, counts in sites.items()]
        console.print(_table(["site", *map(_shown, some)], rows, len(some)))


def _count(count: int | str | None) -> str:
    return "withheld" if count is None else str(count)


def _print_findings(report: "CheckReport | NodesReport") -> None:
    for heading, lines in (("Notes", report.notes), ("Problems", report.problems)):
        if lines:
            console.print(f"{heading} ({len(lines)}):", style="bold")
            console.print("\n".join(f"  - {_shown(line)}" for line in lines[:MOST_PROBLEMS_SHOWN]))
        if len(lines) > MOST_PROBLEMS_SHOWN:
            console.print(f"  ... and {len(lines) - MOST_PROBLEMS_SHOWN} more, which format=json lists")
    if not report.problems:
        console.print("No problems found.")


def _print_nodes(report: "NodesReport") -> None:
    rows = [
        [name, _count(site.images), _count("-" if site.patients == 0 else site.patients)]
        for name, site in report.sites.items()
    ]
    console.print(_table(["site", "images", "patients"], rows, 2))
    _print_classes({name: site.classes for name, site in report.sites.items()})
    _print_findings(report)


def _print(report: "CheckReport", detail: str) -> None:
    sites = report.sites
    rows = [
        [name, str(s.images), str(s.patients or "-"), _commonest(s.sizes), _commonest(s.depths)]
        for name, s in sites.items()
    ]
    console.print(_table(["site", "images", "patients", "sizes", detail], rows, 2))
    _print_classes({name: site.classes for name, site in sites.items()})
    if values := {name: site.values for name, site in report.sites.items() if site.values}:
        rows = [[name, *(f"{value:g}" for value in own.values())] for name, own in values.items()]
        console.print(_table(["site", "lowest label", "median", "highest"], rows, 3))
    _print_findings(report)
    if skipped := sum(site.skipped for site in sites.values()):
        lost = ", ".join(_shown(name) for name, site in sites.items() if site.skipped > site.images)
        way = (
            f", and skipping them would lose most or all of {lost}" if lost else " unless data.skip_bad=true"
        )
        console.print(f"Left out of the tables: {skipped}. Training stops at them{way}.")
    if report.contact_sheet:
        console.print(f"Contact sheet: {_shown(report.contact_sheet)}")


def _check(config: CheckConfig) -> int:
    if config.kit:
        as_service()
    with importing():
        from fedwin.data.inputs import inputs_of
        from fedwin.workflows.check import NodesReport, check_data, check_nodes

    report: CheckReport | NodesReport
    with show_progress():
        if config.kit:
            report = check_nodes(config, config.kit, config.listen, config.wait, config.held_out)
        else:
            report = check_data(config.data, config.held_out, config.out, config.num_clients)
    if config.format == "json":
        print(json.dumps(asdict(report), indent=2))
    elif isinstance(report, NodesReport):
        _print_nodes(report)
    else:
        _print(report, inputs_of(config.data).detail)
    return int(config.strict and bool(report.problems))


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(CheckConfig, _check, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
