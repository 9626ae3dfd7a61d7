"""A site's gate, asked as a server would ask it."""

import json
from dataclasses import replace

import numpy as np
from flwr.app import Context, RecordDict
from scipy.optimize import brentq
from scipy.stats import norm
from support import REPLY_KINDS, local_message

from fedwin.clients.app import app as client_app
from fedwin.clients.policy import Policy
from fedwin.clients.setup import Setup
from fedwin.configs.data_schema import DataConfig
from fedwin.federation.protocol import Evaluation, Request, decode, encode, pack
from fedwin.methods import build_method, build_model, shared_weights

KEYS = ["method=group_norm", "privacy.epsilon=4", "rounds=2", "data.image_size=16", "model.args.widths=[8,8]"]


def exact_epsilon(*noises, delta=1e-5):
    """Of Gaussian releases with these noises over their sensitivities (Balle and Wang, 2018, Theorem 8)."""
    mu = sum(noise**-2 for noise in noises) ** 0.5
    return brentq(lambda e: norm.cdf(mu / 2 - e / mu) - np.exp(e) * norm.cdf(-mu / 2 - e / mu) - delta, 0, 30)


class Node:
    """It keeps nothing between messages but its folder, as if it were restarted for each."""

    def __init__(self, folder, images, plan):
        self.folder, self.plan = folder, plan
        self.setup = Setup("a", str(folder), DataConfig(path=str(images)), device="cpu")
        method = build_method(plan.method)
        self.weights = shared_weights(build_model(plan, method), method)
        folder.mkdir(exist_ok=True)
        self.agrees()

    def agrees(self, **keys):
        keys = {"require_secure_aggregation": False, **keys}
        (self.folder / "policy.yaml").write_text(Policy(**keys).to_yaml())

    def message(self, kind, number=0, run=0, weights=None, statistics=None, **changes):
        """`changes` are keys of the request, of the plan's privacy, or of the plan."""
        header = {key: changes.pop(key) for key in ("unseen", "state_round", "summed") if key in changes}
        privacy = {key: changes.pop(key) for key in ("epsilon", "delta") if key in changes}
        plan = replace(self.plan, privacy=replace(self.plan.privacy, **privacy), **changes)
        request = Request(nonce="n", run=str(run) * 16, round=number, plan=plan.to_json(), **header)
        return local_message(encode(request, pack(weights or self.weights), statistics), kind)

    def ask(self, kind, *arguments, **changes):
        """The reply, or the reason that there is none."""
        context = Context(0, 0, self.setup.node_config(), RecordDict(), {})
        reply = client_app(self.message(kind, *arguments, **changes), context)
        return (
            reply.error.reason
            if reply.has_error()
            else decode(reply.content, REPLY_KINDS.get(kind, Evaluation))
        )

    def accounts(self):
        return list(json.loads((self.folder / "privacy.json").read_text())["runs"].values())

    def log(self):
        return (self.folder / "site.log").read_text()
