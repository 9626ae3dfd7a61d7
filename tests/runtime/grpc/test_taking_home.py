"""Real processes over TLS: a run is watched, a node is killed in it, and every hospital gets its model."""

import json
import re

import pytest
from browser import MARKUP, open_page
from forking import Forks
from support import write_sites

import fedwin
from benchmarks.federations import wait_until
from fedwin.store.run_folder import RunFolder

AWAY, OTHERS, HELD = "away", ["north", "south", "<b>east"], "west"


@pytest.mark.slow
def test_a_hospital_that_is_away_at_the_end_gets_its_model_on_resume(make_kits, backbone, tmp_path):
    names = [AWAY, *OTHERS, HELD]
    kits, run = make_kits(tmp_path / "kits", *map(json.dumps, names)), RunFolder(tmp_path / "run")
    homes = {json.loads(path.read_text())["name"]: path.parent for path in kits.root.glob("sites/*/kit.json")}
    data = {name: {MARKUP: 14, "well": 14} for name in map(str, range(len(names)))}
    write_sites(tmp_path / "data", data)
    keys = [f"kit={kits.server}", "wait=300", "grace=1", "deadline=300"]
    training = ["method=fedwin_plus", "model=small", "model.args.widths=[8,8,8]", f"probe.model={backbone}"]
    training += ["data.image_size=32", "data.val_fraction=0.4", "rounds=3", f"held_out=[{HELD}]"]
    live = run.path / "report.html"

    with Forks(tmp_path) as processes:

        def node(name):
            own = f"data.path={tmp_path / 'data' / str(names.index(name))}"
            return processes.fedwin("node", f"kit='{homes[name]}'", own, "device=cpu", "heartbeat=10")

        nodes = {name: node(name) for name in names[1:]}
        server = processes.fedwin("serve", *keys, *training, f"out={run.path}")
        wait_until(lambda: live.exists() and live.read_text().count(">yes<") == 4, lambda: server.output)
        text = " ".join(open_page(live).text.split())
        assert "starting" in text and "away trains no" in text and "<b>east trains yes" in text

        away = node(AWAY)
        away.expect("Round 2 of 3. Answered evaluate")
        away.kill()
        assert server.wait() == 0, server.output
        assert run.undelivered() == [AWAY] and not (homes[AWAY] / "models").exists()
        assert "away has not received the model" in server.output
        assert "away has not received the model" in open_page(live).text

        nodes[AWAY] = node(AWAY)
        resumed = processes.fedwin("serve", *keys, f"resume={run.path}")
        assert resumed.wait() == 0, resumed.output

    assert run.undelivered() == [] and "has not received" not in live.read_text()
    summary, identifier = run.summary(), run.roster().run_id
    for name, home in homes.items():
        assert fedwin.load(home / "models" / identifier).model_hash == fedwin.load(run.bundle).model_hash
        ended = f"Run {identifier} has ended.\nModel:  {home}/models/{identifier}\nReport: {home}/report.html"
        assert nodes[name].output.count(ended) == 1
    assert re.search(r"^[\d-]{10}T[\d:]{8}Z Round 3 of 3\. Answered train", nodes["north"].output, re.M)
    for name in (AWAY, "<b>east", HELD):
        text = open_page(homes[name] / "report.html").text
        assert f"{name}: your results" in text and MARKUP in text and "north" not in text
        assert f"{summary['sites'][name]['score']:.3f}" in text
        assert ("Masked: the server can read only its sum" in text) == (name != HELD)
    own = fedwin.load(homes[AWAY] / "models" / identifier, site_state=homes[AWAY])
    assert own.in_site_view
