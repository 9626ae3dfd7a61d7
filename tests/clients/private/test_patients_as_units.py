"""Where patients are known, they are what is counted, sampled and clipped."""

import json

import numpy as np
from private_node import Node

from fedwin.clients import dp, training
from fedwin.clients.dp_sgd import DpSgd
from fedwin.federation.protocol import DESCRIBE, TRAIN


def test_patients_are_counted_and_none_both_trains_and_validates(tmp_path, patients, plan, node, monkeypatch):
    monkeypatch.setattr(dp, "normal", lambda shape: np.array(0.0))
    other = Node(tmp_path / "other", patients, plan)
    other.setup.data.strict = False  # which keeps a manifest's split as it is
    facts = other.ask(DESCRIBE).header.sites["a"]
    assert (facts.unit, facts.train_images, facts.validation_images) == ("patient", 8, 11)
    assert node.ask(DESCRIBE, run=1).header.sites["a"].unit == "image"


def test_a_step_takes_whole_patients_unless_the_run_began_with_images(tmp_path, patients, plan, monkeypatch):
    node, steps = Node(tmp_path, patients, plan), []
    monkeypatch.setattr(dp, "normal", lambda shape: np.array(0.0))
    monkeypatch.setattr(training, "poisson_sample", lambda units, rate: units[[0, 2, -1]])
    sums = DpSgd.clipped_sums

    def recorded(rule, batch, sizes):
        steps.append((len(batch.pixels), sizes))
        return sums(rule, None, [])

    monkeypatch.setattr(DpSgd, "clipped_sums", recorded)
    node.ask(DESCRIBE, run=2)
    node.ask(TRAIN, 1, run=2)
    record = json.loads((tmp_path / "privacy.json").read_text())
    record["runs"]["2" * 16]["units"]["a"] = "image"
    (tmp_path / "privacy.json").write_text(json.dumps(record))
    node.ask(TRAIN, 2, run=2)
    assert [(images, sorted(sizes)) for images, sizes in steps] == [(13, [1, 2, 10]), (3, [1, 1, 1])]
