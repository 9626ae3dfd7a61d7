"""What a study says in words."""

import shutil

from fedwin.analysis.study import Analysis
from fedwin.reports.study_verdict import study_verdict
from fedwin.store.study_folder import MANY_IMAGES, RunKey
from fedwin.store.study_runs import finished_runs
from fedwin.study import main

BEHIND = "FedWIN is not ahead on these data."


def analyse(folder):
    return Analysis(folder.design(), finished_runs(folder, folder.design()), "fedavg", 400, None)


def test_the_terminal_and_the_page_name_the_method_that_beats_fedwin(invented_study, tmp_path, capsys):
    folder = invented_study(tmp_path, {"fedwin": 0, "fedavg": 1, "<b>[red]": 3}, seeds=(0, 1, 2))
    assert main([f"resume={tmp_path}", "report_only=true", "resamples=400"]) == 0
    analysis = analyse(folder)
    best, behind = analysis.score("<b>[red]"), analysis.score("fedwin")
    said = (
        f"The best method at unseen sites is <b>[red], with a mean AUC of {best.value:.3f} "
        f"[{best.low:.3f}, {best.high:.3f}]. Its lead over fedwin is {best.value - behind.value:+.3f} ["
    )
    terminal, page = " ".join(capsys.readouterr().out.split()), (tmp_path / "report.html").read_text()
    assert f"{BEHIND} {said}" in terminal and "use <b>[red]." in terminal
    assert BEHIND in page and said.replace("<b>", "&lt;b&gt;") in page


def test_methods_that_use_more_than_one_image_do_not_compete(invented_study, tmp_path):
    skills = {"deepall": 5, "tent": 5, "fedwin": 3, "fedavg": 0}
    verdict = study_verdict(analyse(invented_study(tmp_path, skills, kinds={"tent": MANY_IMAGES})))
    assert len(verdict) == 2 and verdict[0].startswith("The best method at unseen sites is fedwin,")
    assert verdict[1].startswith("Its lead over fedavg") and verdict[1].endswith("use fedwin.")


def test_a_tie_is_not_a_win_for_fedwin(invented_study, tmp_path):
    verdict = study_verdict(analyse(invented_study(tmp_path, {"fedwin": 1, "fedavg": 1})))
    assert verdict[0] == BEHIND and "may be chance" in verdict[2]


def test_an_unfinished_study_says_how_little_it_rests_on(invented_study, tmp_path):
    folder = invented_study(tmp_path, {"fedwin": 3, "fedavg": 0})
    shutil.rmtree(folder.run(RunKey("fedavg", "", "a", 1)).path)
    assert study_verdict(analyse(folder))[2:] == [
        "That rests on one seed, and another may change the order.",
        "Not every run has finished, so this may change.",
    ]
    shutil.rmtree(folder.run(RunKey("fedwin", "", "a", 0)).path)
    assert "cannot be compared yet" in study_verdict(analyse(folder))[1]
    shutil.rmtree(folder.run(RunKey("fedavg", "", "b", 0)).path)
    assert study_verdict(analyse(folder)) == []
