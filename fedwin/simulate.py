"""Train across simulated hospitals, and score the model at hospitals that took no part.

  python -m fedwin.simulate num_clients=7                     synthetic eyes: 7 train, 2 are unseen
  python -m fedwin.simulate data.path=DIR held_out=[siteA]    DIR/<site>/<class>/<image>, or a manifest
  python -m fedwin.simulate data.path=DIR held_out=[siteA] model=resnet18 model.pretrained=true
  python -m fedwin.simulate resume=RUN                        continue a run that was cut short
  python -m fedwin.simulate config=RUN/config.yaml seed=1     repeat a run, with changes

The run goes to out=RUN, by default a new folder under runs/. docs/configuration.md describes it.
"""

import sys
from collections.abc import Sequence

from fedwin.cli import run_command, show_progress
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.loading import importing


def _simulate(config: RunConfig) -> None:
    with importing():
        from fedwin.cli.tables import print_run
        from fedwin.store.image_scores import log_withheld_scores
        from fedwin.workflows.run import run_simulation

    with show_progress():
        folder = run_simulation(config)
    print_run(folder.summary(), folder.path)
    with show_progress():
        log_withheld_scores(folder)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(RunConfig, _simulate, __doc__, arguments, compose_run)


if __name__ == "__main__":
    sys.exit(main())
