"""Make the kits of a federation: a private CA, the server's certificate, and a key for each site.

  python -m fedwin.provision sites=[a,b,c] host=HOST port=9092 out=KITS     KITS/server, KITS/sites/<name>
  python -m fedwin.provision out=KITS add=[d] revoke=[b]                    a running server follows at once
  python -m fedwin.provision new_key=DIR                                    at a site: a key of its own
  python -m fedwin.provision out=KITS add=[e] public_keys.e=site.pub        a kit for that site, with no key
  python -m fedwin.provision out=KITS renew=true                            new certificates, same keys

docs/deployment.md goes from here to a trained model.
"""

import sys
from collections.abc import Sequence

from fedwin.cli import console, run_command
from fedwin.configs.command_schema import ProvisionConfig


def _provision(config: ProvisionConfig) -> None:
    from fedwin.workflows.provision import provision

    console.print("\n".join(provision(config)))


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(ProvisionConfig, _provision, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
