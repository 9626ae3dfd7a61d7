"""Run a hospital's node: it connects out to the server, and answers what its policy.yaml allows.

  python -m fedwin.node kit=KITS/sites/a data.path=DIR             DIR/<class>/<image>, or a manifest
  python -m fedwin.node kit=KITS/sites/a data.path=DIR preflight=true  try the data and the way to the server
  python -m fedwin.node kit=KITS/sites/a data.path=DIR dry_run=true    list what would leave; send nothing
  python -m fedwin.node config=node.yaml                           the same keys, from a file

It serves run after run until it is stopped. The kit's folder gets each run's model, in models/, and
report.html, beside audit.jsonl and site.log. docs/hospital.md has the steps, and docs/privacy.md what leaves.
"""

import contextlib
import sys
from collections.abc import Sequence

from fedwin.cli import console, run_command, show_progress
from fedwin.cli.command import as_service
from fedwin.configs.command_schema import NodeConfig
from fedwin.errors import UserError


def _preflight(config: NodeConfig) -> None:
    from fedwin.workflows.node import preflight

    with show_progress():
        findings = preflight(config)
    for found in findings:
        style = {"failed": "red", "warning": "yellow"}.get(found.verdict)
        console.print(f"{found.step:<12} {found.verdict:<9} {found.text}".rstrip(), style=style)
    if failed := [found.step for found in findings if found.verdict == "failed"]:
        raise UserError(f"The node is not ready. Mend: {', '.join(failed)}.")


def _node(config: NodeConfig) -> None:
    as_service()
    if config.preflight:
        _preflight(config)
        return
    if config.dry_run:
        from fedwin.cli.outgoing import print_dry_run
        from fedwin.workflows.dry_run import dry_run

        with show_progress():
            result = dry_run(config)
        print_dry_run(result)
        return
    from fedwin.workflows.node import serve_site

    with show_progress(timed=True), contextlib.suppress(KeyboardInterrupt):  # that is how a node ends
        serve_site(config)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(NodeConfig, _node, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
