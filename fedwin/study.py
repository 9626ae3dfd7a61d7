"""Compare methods at hospitals that took no part in training: methods x held-out sites x seeds.

  python -m fedwin.study data.path=DIR methods=[fedavg,fedwin] seeds=[0,1,2] out=STUDY
  python -m fedwin.study ... methods=[fedavg,fedwin,pooled,deepall]     with the two references
  python -m fedwin.study ... methods=[local,fedwin]                     what a site gains over training alone
  python -m fedwin.study ... protocol=train_on_one                      or protocol=fixed held_out=[a,b]
  python -m fedwin.study ... sweep.train.lr=[0.01,0.05]                 chosen on training sites
  python -m fedwin.study ... methods=[fedwin,plain] variants.plain="method=fedwin method.episodes.every=0"
  python -m fedwin.study kit=KITS/server methods=[fedavg,fedwin]        at real hospitals' nodes
  python -m fedwin.study methods=[fedavg,fedwin] dry_run=true           what those would be sent, to approve
  python -m fedwin.study resume=STUDY                                   or repeat the command
  python -m fedwin.study resume=STUDY report_only=true                  report on what has finished

It takes the keys of fedwin.simulate too. docs/study.md explains the rest.
"""

import json
import sys
from collections.abc import Sequence

from fedwin.cli import run_command, show_progress
from fedwin.cli.command import as_service
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.plan import study_digest
from fedwin.configs.resume import compose_study
from fedwin.loading import importing


def _print_for_approval(config: StudyConfig) -> None:
    from fedwin.workflows.study.nodes import plans_to_approve

    plans = plans_to_approve(config)
    print(json.dumps({"format": 1, "study": [plan.to_dict() for plan in plans]}, indent=2))
    print(f"approved_config: {study_digest(plans)}", file=sys.stderr)


def _study(config: StudyConfig) -> None:
    if config.dry_run:
        _print_for_approval(config)
        return
    if config.kit:
        as_service()
    with importing():
        from fedwin.cli.tables import print_study
        from fedwin.reports.study_page import study_verdict
        from fedwin.workflows.study import run_study

    with show_progress():
        outcome = run_study(config)
    print_study(outcome.tables, study_verdict(outcome.analysis), outcome.folder.path)
    outcome.require_whole()


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(StudyConfig, _study, __doc__, arguments, compose_study)


if __name__ == "__main__":
    sys.exit(main())
