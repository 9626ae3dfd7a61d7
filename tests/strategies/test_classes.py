"""A run's classes: at nodes that keep their names to themselves, in simulations, and in studies."""

import json
import re
import secrets

import pytest
from flwr.app import Context, RecordDict
from support import local_message, write_sites

from fedwin import node, provision, study
from fedwin.clients.app import app as client_app
from fedwin.clients.audit import read_audit
from fedwin.clients.folder import SiteFolder
from fedwin.clients.policy import POLICY, Policy
from fedwin.clients.setup import Setup
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.data import open_federation
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.classes import check_own_sites, disagreement, rival_names, run_classes
from fedwin.federation.protocol import DataReport, Naming, NamingKey, Request, decode, encode
from fedwin.federation.secure.names import DIGITS, Namer, proofs_for
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.grpc.vouching import certify_simulated
from fedwin.runtime.pool import Pool, Worker
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.strategies import rounds
from fedwin.strategies.attendance import Attendance, Census
from fedwin.workflows.run import run_simulation

KEYS = ["method=fedavg", "model.args.widths=[8,8,8]", "data.image_size=32", "rounds=1", "device=cpu"]
TWO, RENAMED, THREE = "glaucoma normal", "glaucoma healthy", "cataract glaucoma normal"
PATIENTS = "MRN001 MRN002 MRN003"


def folders(root, sites, images=7):
    return write_sites(root, {site: dict.fromkeys(names.split(), images) for site, names in sites.items()})


class Nodes:
    """A server and nodes in this process. Each node has only its own folder, and none is simulated."""

    def __init__(self, root, *keys, unseen=(), **sites):
        self.folder, data = RunFolder(root / "run"), folders(root / "data", sites)
        self.config = compose(RunConfig, [*KEYS, "min_sites=1", *keys])
        roster = Roster({name: [name] for name in sites if name not in unseen}, [*unseen], simulated=False)
        self.folder.start(self.config, roster)
        self.setups = {
            name: Setup(name, str(self.folder.site(name)), DataConfig(path=str(data / name)), device="cpu")
            for name in sites
        }
        for name in sites:
            SiteFolder(self.folder.site(name)).write(POLICY, Policy().to_yaml().encode())
        certify_simulated(self.folder)

    def run(self, start_with=0):
        grid = SimulationGrid([*self.setups.values()], Pool([Worker("cpu")]))
        rounds.run_rounds(grid, self.folder, Attendance(start_with=start_with))
        return self.folder.summary()

    def describe(self, name, naming=None):
        request = Request(
            nonce="n", run="0" * 16, round=0, plan=Plan.of(self.config).to_json(), naming=naming
        )
        context = Context(0, 0, self.setups[name].node_config(), RecordDict(), {})
        reply = client_app(local_message(encode(request), protocol.DESCRIBE), context)
        return reply.error.reason if reply.has_error() else decode(reply.content, DataReport).header

    def sent(self, name):
        return read_audit(SiteFolder(self.folder.site(name)))

    def console(self, name):
        return (self.folder.site(name) / "site.log").read_text()


def test_names_that_agree_need_no_key_and_a_site_may_lack_a_class(tmp_path):
    nodes = Nodes(tmp_path, "privacy.secure_aggregation=true", a=THREE, b="Cataract GLAUCOMA normal", c=TWO)
    assert [name.lower() for name in nodes.run()["classes"]] == THREE.split()
    told = [
        one["header"]["sites"]["c"]["classes"] for one in nodes.sent("c") if one["kind"] == protocol.DESCRIBE
    ]
    assert told == [[], [], TWO.split()]


def test_a_name_at_one_node_stays_there_and_its_label_map_lets_the_run_resume(tmp_path):
    nodes = Nodes(tmp_path, "data.positive_class=glaucoma", a=TWO, b=TWO, c=RENAMED)
    with pytest.raises(UserError, match=r"classes of c disagree.*data\.label_map.*data\.classes") as error:
        nodes.run()
    assert "healthy" not in f"{error.value} {nodes.sent('c')}"
    assert "'data.label_map={healthy:normal}'" in nodes.console("c")
    assert {one["kind"] for one in nodes.sent("a")} == {protocol.DESCRIBE}
    nodes.setups["c"].data.label_map = {"healthy": "normal"}
    assert nodes.run()["classes"] == TWO.split()


@pytest.mark.parametrize(
    ("keys", "sites", "cause"),
    [
        ([], {"a": TWO, "b": PATIENTS}, "classes of a, b disagree"),
        ([], {"a": TWO, "b": f"{TWO} MRN001", "c": TWO}, "classes of b disagree"),
        ([], {"b": PATIENTS}, r"only b trains.*data\.classes"),
        (["task=ordinal"], {"a": "0 1", "b": "0 1 MRN001", "c": "0 1"}, "b has labels that are not grades"),
        (["data.classes=[glaucoma,normal]"], {"a": TWO, "b": f"{TWO} MRN001"}, r"b: its classes are not"),
        (["data.classes=[glaucoma,normal,cyst]"], {"b": TWO}, "cyst, of which no site"),
        (["data.positive_class=glaucoma"], {"a": THREE, "b": THREE}, "needs two classes"),
        (["data.positive_class=cyst"], {"a": TWO, "b": TWO}, "cyst is not one of"),
    ],
)
def test_a_run_stops_before_it_trains_and_no_patient_is_named(tmp_path, keys, sites, cause):
    nodes = Nodes(tmp_path, *keys, **sites)
    with pytest.raises(UserError, match=cause) as error:
        nodes.run()
    assert "mrn" not in f"{error.value} {nodes.sent('b')}".lower()
    assert {one["kind"] for one in nodes.sent("b")} == {protocol.DESCRIBE}


@pytest.mark.parametrize(
    ("keys", "names", "cause"),
    [
        (["data.classes=[glaucoma,normal]"], RENAMED, "its classes are not the run's"),
        (["task=ordinal"], "0 healthy", "labels that are not grades"),  # which the server finds
    ],
)
def test_a_node_that_mends_its_folders_needs_no_restart(tmp_path, keys, names, cause):
    nodes = Nodes(tmp_path, *keys, a=names)
    with pytest.raises(UserError, match=cause):
        nodes.run()
    (tmp_path / "data/a/healthy").rename(tmp_path / "data/a" / ("normal" if names == RENAMED else "1"))
    assert "healthy" not in nodes.run()["classes"]


def test_an_unseen_node_that_mends_its_folders_is_scored_on_resume(tmp_path):
    nodes = Nodes(tmp_path, "data.classes=[glaucoma,normal]", unseen="b", a=TWO, b=RENAMED)
    assert nodes.run()["sites"]["b"]["score"] is None
    with pytest.raises(UserError, match="No score came from b"):
        nodes.run()
    (tmp_path / "data/b/healthy").rename(tmp_path / "data/b/normal")
    assert nodes.run()["sites"]["b"]["score"] is not None


def test_two_spellings_at_two_nodes_each_stop_the_run(tmp_path):
    nodes = Nodes(tmp_path, a=TWO, b=TWO, c=RENAMED, d=RENAMED)
    with pytest.raises(UserError, match=r"healthy at c, d may be another name.*data\.classes"):
        nodes.run()
    assert "'data.label_map={healthy:normal}'" in nodes.console("d")


def test_named_classes_take_one_message_and_an_unseen_node_with_another_name_gives_no_score(tmp_path):
    nodes = Nodes(tmp_path, "data.classes=[normal,Glaucoma]", unseen="bc", a=TWO, b=RENAMED, c=THREE)
    summary = nodes.run()
    assert summary["classes"] == ["normal", "Glaucoma"]
    assert [one["kind"] for one in nodes.sent("a")].count(protocol.DESCRIBE) == 1
    assert summary["sites"]["c"]["unknown_images"] == 7 and summary["sites"]["c"]["score"] is not None
    assert "healthy" not in json.dumps(summary) and "{healthy:normal}" in nodes.console("b")
    nodes.setups["b"].data.label_map = {"healthy": "normal"}
    assert nodes.run()["sites"]["b"]["score"] is not None


def test_a_late_node_answers_only_about_the_runs_classes(tmp_path, monkeypatch):
    nodes = Nodes(tmp_path, a=TWO, b=TWO, c=RENAMED, d="Normal Glaucoma")
    monkeypatch.setattr(Attendance, "gather_first", lambda *_: ["a", "b"])
    summary = nodes.run()
    assert [name for name, site in summary["sites"].items() if site["role"] == "train"] == ["a", "b", "d"]
    assert any("not taken in: c: its classes" in note for note in summary["notes"])
    assert "healthy" not in f"{summary} {nodes.sent('c')}" and "{healthy:normal}" in nodes.console("c")


def test_a_servers_word_does_not_get_it_the_names(tmp_path):
    nodes = Nodes(tmp_path, a=PATIENTS)
    keys = {"itself": nodes.describe("a").key, "b": NamingKey(key=Namer(bytes(32), []).key, signature="")}
    tags = nodes.describe("a", Naming(keys=keys, certificates={})).tags
    echoed = [half for own in tags.values() for tag in own for half in (tag[:DIGITS], tag[DIGITS:])]
    for proofs in ([], echoed):
        assert nodes.describe("a", Naming(keys=keys, certificates={}, proofs=proofs)) == "classes"


def test_under_secure_aggregation_only_a_certified_site_can_compare_names(tmp_path):
    nodes = Nodes(tmp_path, "privacy.secure_aggregation=true", a=PATIENTS, b=TWO)
    signed, certificates = nodes.describe("b").key, nodes.folder.roster().certificates
    assert len(nodes.describe("a", Naming(keys={"b": signed}, certificates=certificates)).tags["b"]) == 3
    other = signed.model_copy(update={"key": Namer(bytes(32), []).key})
    assert nodes.describe("a", Naming(keys={"b": other}, certificates=certificates)) == "masking"


def test_tags_match_only_within_a_pair_and_a_run():
    def compared():
        sites = {name: Namer(secrets.token_bytes(32), names.split()) for name, names in held.items()}
        keys = {name: site.key for name, site in sites.items()}
        tags = {name: site.tags({k: keys[k] for k in keys if k != name}) for name, site in sites.items()}
        return tags["a"], sites["a"].proven(keys, [*filter(None, proofs_for("a", tags))])

    held = {"a": "01 no_dr own", "b": "1 x", "c": "NO_DR x"}
    (first, proven), (second, _) = compared(), compared()
    assert proven == ["01", "no_dr"]
    assert len({tag[:DIGITS] for tags in (first, second) for own in tags.values() for tag in own}) == 12


def test_a_dry_run_shows_each_step_or_the_refusal(tmp_path, capsys):
    assert provision.main(["sites=[a]", "host=127.0.0.1", f"out={tmp_path}/kits"]) == 0
    own = [f"kit={tmp_path}/kits/sites/a", f"data.path={folders(tmp_path / 'data', {'a': RENAMED})}/a"]
    for keys, steps, shown in (([], 3, '"healthy"]'), (["data.classes=[glaucoma,normal]"], 1, '"classes"}')):
        settings = tmp_path / "settings.json"
        config = compose(RunConfig, [*KEYS, *keys, "privacy.secure_aggregation=true"])
        settings.write_text(Plan.of(config).to_json())
        capsys.readouterr()
        assert node.main([*own, "device=cpu", "dry_run=true", f"settings={settings}"]) == 0
        printed = capsys.readouterr().out
        assert len(re.findall(r"(?m)^query\.describe: ", printed)) == steps and shown in printed


def own_sites(root, sites, *keys):
    config = compose(RunConfig, [*KEYS, f"data.path={folders(root, sites, 1)}", *keys])
    found = open_federation(config.data, seed=0, num_clients=None, held_out=config.held_out)
    check_own_sites(config.data, [*found.train.values()], [*found.unseen.values()], pooled=config.pooled)


@pytest.mark.parametrize(
    ("sites", "keys"),
    [
        ({"a": THREE, "b": TWO}, ["held_out=[b]"]),
        ({"a": THREE, "b": TWO}, ["pooled=true"]),
        ({"a": THREE, "b": TWO}, ["data.classes=[normal,glaucoma,cataract]"]),
        ({"a": THREE, "b": TWO, "c": THREE}, ["held_out=[c]"]),
        ({"a": TWO, "b": TWO, "c": THREE}, ["held_out=[c]", "data.positive_class=glaucoma"]),
        ({"a": TWO, "b": "normal"}, []),
        ({"a": "x y", "b": "y z", "c": "x z"}, []),
        ({"a": TWO, "b": RENAMED}, ["data.label_map={b:{healthy:normal}}"]),
    ],
)
def test_a_simulation_whose_names_agree_goes_on(tmp_path, sites, keys):
    own_sites(tmp_path, sites, *keys)


@pytest.mark.parametrize(
    ("sites", "keys", "cause"),
    [
        ({"a": TWO, "b": RENAMED}, ["pooled=true"], r"data\.classes.*label_map={b:{healthy:normal}}"),
        ({"a": TWO, "b": TWO, "c": RENAMED}, ["held_out=[c]"], "{c:{healthy:normal}}"),
        ({"a": RENAMED, "b": TWO, "c": TWO}, ["held_out=[b,c]"], "{a:{healthy:normal}}"),
        ({"a": TWO, "b": f"{TWO} nromal"}, [], "{b:{nromal:normal}}"),
        ({"a": TWO, "b": THREE}, ["data.classes=[glaucoma,normal]"], "{b:{cataract:CLASS}}.*null"),
        ({"a": TWO}, ["data.classes=[normal,Normal]"], "each only once"),
        ({"a": THREE}, ["data.positive_class=glaucoma"], "needs two classes"),
    ],
)
def test_a_simulation_whose_names_disagree_stops(tmp_path, sites, keys, cause):
    with pytest.raises(UserError, match=cause):
        own_sites(tmp_path, sites, *keys)


def test_runs_and_studies_stop_before_their_folder_is_made(tmp_path, capsys):
    data = folders(tmp_path / "data", {"a": TWO, "b": f"{TWO} nromal", "c": TWO})
    keys = [*KEYS[1:], f"data.path={data}", f"out={tmp_path}/out"]
    with pytest.raises(UserError, match=r"b:{nromal:normal}"):
        run_simulation(compose(RunConfig, [*keys, "num_clients=9"]))
    assert study.main([*keys, "methods=[fedavg]"]) != 0
    assert "b:{nromal:normal}" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_masks_may_lack_a_class_and_may_not_number_one_in_two_ways():
    masks = DataConfig(masks=True)
    assert run_classes(masks, {"a": ["0"], "b": ["0", "3"]}) == ["0", "1", "2", "3"]
    assert rival_names(masks, {"a": ["0", "1"], "b": ["0", "1", "2"]}) == []
    assert rival_names(masks, {"a": ["0", "1"], "b": ["0", "2"]}) == ["2"]


@pytest.mark.parametrize("name", ["no finding", "gesünd", "true", "1.5", "a,b"])
def test_the_label_map_that_is_shown_can_be_given(tmp_path, name):
    shown = disagreement(DataConfig(), "a", ["ill", name], ["ill", "well"], alone=True).split("'")[1]
    (tmp_path / "keys.yaml").write_text(shown)
    given = shown if shown.startswith("data.") else f"config={tmp_path}/keys.yaml"
    assert compose(RunConfig, [given]).data.label_map == {name: "well"}


def test_a_refused_resume_leaves_the_settings_as_they_were(tiny, backbone, tmp_path, monkeypatch):
    def refuse(*_):
        raise UserError("refused")

    folder, wrong = RunFolder(tmp_path / "run"), tmp_path / "wrong.safetensors"
    keys = ["method=fedavg", f"model.name={backbone}", "model.tune=head", "data.image_size=28"]
    monkeypatch.setattr(Census, "describe", refuse)
    with pytest.raises(UserError, match="refused"):
        run_simulation(
            compose(RunConfig, ["num_clients=2", "workers=1", *tiny[6:9], *keys, f"out={folder.path}"])
        )
    stored = {path: path.read_bytes() for path in folder.path.rglob("*.yaml")}
    wrong.write_bytes((backbone / "model.safetensors").read_bytes()[:-1] + b"!")
    for change, cause in (
        ({"model.pretrained": str(wrong)}, "not the weights"),
        ({"min_sites": 1}, "refused"),
    ):
        with pytest.raises(UserError, match=cause):
            run_simulation(compose_run(RunConfig, {"resume": str(folder.path), **change}))
        assert {path: path.read_bytes() for path in stored} == stored
