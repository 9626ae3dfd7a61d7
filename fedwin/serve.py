"""Train across real hospitals: wait for their nodes, run the rounds, and score the unseen ones.

  python -m fedwin.serve kit=KITS/server held_out=[c] out=RUN      takes simulate's training keys too
  python -m fedwin.serve kit=KITS/server resume=RUN                continue; if finished, score newcomers
  python -m fedwin.serve dry_run=true rounds=30 > settings.json    what nodes would be sent, to approve
  python -m fedwin.serve flower_app=true data.sites=[a,b,c] out=RUN    for `flwr run` on stock SuperNodes

fedwin.status shows a running server, and fedwin.stop ends it cleanly. docs/deployment.md has the steps.
"""

import json
import sys
from collections.abc import Sequence

from fedwin.cli import console, run_command, show_progress
from fedwin.cli.command import as_service
from fedwin.configs.command_schema import ServeConfig
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_served


def _serve(config: ServeConfig) -> None:
    if config.dry_run:
        plan = Plan.of(config)
        print(json.dumps(plan.to_dict(), indent=2))
        print(f"approved_config: {plan.digest()}", file=sys.stderr)
        return
    as_service()
    from fedwin.cli.tables import print_run
    from fedwin.workflows.serve import prepare_flower_app, run_deployment

    with show_progress():
        if config.flower_app:
            console.print(f"Start the run with: flwr run {prepare_flower_app(config)} FEDERATION")
            return
        folder = run_deployment(config)
    print_run(folder.summary(), folder.path)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(ServeConfig, _serve, __doc__, arguments, compose_served)


if __name__ == "__main__":
    sys.exit(main())
