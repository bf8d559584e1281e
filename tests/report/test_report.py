import csv
import json
from html.parser import HTMLParser

import pytest

from gar_gym import TeacherPolicy, collect
from gar_gym.cli import main
from gar_gym.evaluation import Task, compare
from gar_gym.evaluation.results import summarize, write_results
from gar_gym.report.page import write_report
from tests.models import Drift, some_contexts

NAMES = ["<script>alert(1)</script>", "=SUM(A1)", r"[50%] $\frac$ & a_b", 'café, "noir"\nnext']


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_it_opens_with_the_answer_and_names_stay_text(markov_policy, tmp_path):
    policies = {"teacher": TeacherPolicy(markov_policy.teacher), NAMES[2]: markov_policy}
    evaluations = compare(policies, [Task(name, Drift) for name in NAMES], 5, progress=False)
    results = summarize(policies, evaluations, Drift)
    write_results(tmp_path / "é scores", {"teacher": NAMES[0], **results})
    page = Page(write_report(tmp_path))
    speed = results["policies"]["teacher"]["latency_ms"] / results["policies"][NAMES[2]]["latency_ms"]
    texts = [text for text in page.texts if text]
    assert [
        texts[texts.index(question) + 1] for question in ("Success kept", "Speed gained", "How Gaussian")
    ] == ["100%", f"{speed:.1f}×", "not measured"]
    assert set(NAMES) <= set(texts) and "script" not in dict(page.tags)
    assert all(found["src"].startswith("data:") for tag, found in page.tags if tag == "img")
    links = [found["href"] for tag, found in page.tags if tag == "a" and not found["href"].startswith("#")]
    assert {link.rpartition(".")[2] for link in links} == {"csv", "tex", "pdf", "png"}
    assert all((tmp_path / link).stat().st_size for link in links)
    with next(tmp_path.glob("report/*tasks.csv")).open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)][1:] == [NAMES[0], "'=SUM(A1)", *NAMES[2:]]
    assert (
        r"{[}50\%] \$\textbackslash{}frac\$ \& a\_b &" in next(tmp_path.glob("report/*tasks.tex")).read_text()
    )
    write_report(tmp_path)


def test_it_never_writes_over_what_is_not_its_own(markov_policy, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no evaluation"):
        write_report(tmp_path)
    markov_policy.save(tmp_path / "policy")
    (tmp_path / "features.json").write_text("[]")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="already exists"):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_the_commands_fill_a_run_and_resume(markov_policy, tmp_path, capsys):
    markov_policy.save(tmp_path / "policy")
    collect(markov_policy.teacher, some_contexts(), tmp_path / "bank", progress=False)
    teacher = ["--teacher", "tests.models:analytic_teacher"]
    common = [
        *teacher,
        "--observations",
        "tests.models:some_contexts",
        "--contexts",
        "4",
        "--samples",
        "64",
        "--out",
        str(tmp_path),
    ]
    fitted = ["--policy", str(tmp_path / "policy"), "--bank", str(tmp_path / "bank")]
    analyze = ["analyze", "identities", "features", "moments", "covariance", *common, *fitted]
    assert main(["diagnose", *common]) == main(analyze) == 0
    assert "near Gaussian" in capsys.readouterr().out
    written = (tmp_path / "moments.json").stat().st_mtime_ns
    assert main([*analyze, "--json"]) == 0 and (tmp_path / "moments.json").stat().st_mtime_ns == written
    assert json.loads(capsys.readouterr().out)["analyses"]["moments"]["contexts"] == 4
    assert main([*analyze, "--seed", "1"]) == main(["analyze", "sweep", *common]) == 1
    errors = capsys.readouterr().err
    assert "already holds an earlier identities" in errors and "sweep needs --bank" in errors
    scene = [
        "--env",
        "tests.analysis.test_diversity:TwoObjects",
        "--policy",
        "teacher",
        f"{tmp_path}/policy:teacher-sample",
    ]
    assert main(["analyze", "diversity", *teacher, *scene, "--runs", "4", "--out", str(tmp_path)]) == 0
    assert main(["report", str(tmp_path)]) == 0
    figures = {path.stem for path in tmp_path.glob("report/*.pdf")}
    assert figures == {"gaussianity", "calibration", "convergence", "features", "diversity"}


@pytest.mark.slow
def test_the_diffusion_demo_draws_and_animates(tmp_path):
    from PIL import Image

    assert main(["demo", "diffusion", "--out", str(tmp_path)]) == 0
    with Image.open(tmp_path / "diffusion.gif") as animation:
        assert animation.n_frames > 50
