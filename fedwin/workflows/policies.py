"""The policies of simulated sites."""

from collections.abc import Collection

from fedwin.clients.policy import Policy
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.methods import build_method


def simulated_policies(config: RunConfig, clients: Collection[str]) -> dict[str, Policy]:
    """Each client agrees to whatever the user configured, less what `policies` takes back."""
    if unknown := sorted(config.policies.keys() - set(clients)):
        raise UserError(f"policies names {', '.join(unknown)}, but the sites are {', '.join(clients)}.")
    settings = Plan.of(config).to_dict()
    named = [settings["model"]["name"], settings["method"]["name"], config.data.augment.transform.label]
    weights = [str(config.model.weights_source)] if config.model.holds_weights else []
    if config.probe.enabled:
        named.append(config.probe.model)
        weights.append(str(config.probe.pretrained))
    willing = Policy(
        roles=["train", "evaluate"],
        per_site_bank=config.method.bank == "per_site",
        consents=sorted(build_method(config.method).disclosures() - {"per_site_bank"}),
        min_images=config.min_images,
        min_train_images=1,
        min_class_images=1,
        plug_ins=[name for name in named if name],
        weights=weights,
        download_weights=bool(weights),  # a cluster's workers have caches of their own
        max_rounds=None,
        max_epochs=None,
        max_batch_size=None,
        max_image_size=None,
        max_parameters=None,
    )
    return {
        name: willing.changed(config.policies.get(name, {}), f"Invalid policies.{name}") for name in clients
    }
