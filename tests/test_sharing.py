import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pytest

from benchmarks.tasks import TEACHERS
from gar_gym import GARPolicy, distill, load_teacher
from gar_gym.cli import main
from tests.models import BRIEF, contexts

COMMIT = "0123456789abcdef0123456789abcdef01234567"
STATES = np.random.default_rng(0).normal(size=(20, 19)).astype(np.float32)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Uploads land in the Hub's real cache layout, from which its real client reads, offline."""

    def place(repo_id, folder_path):
        home = tmp_path / "cache" / f"models--{repo_id.replace('/', '--')}"
        shutil.copytree(folder_path, home / "snapshots" / COMMIT)
        (home / "refs").mkdir()
        (home / "refs/main").write_text(COMMIT)

    api = mock.create_autospec(huggingface_hub.HfApi)
    api.return_value.create_repo.side_effect = lambda repo_id, **_: mock.Mock(repo_id=repo_id)
    api.return_value.upload_folder.side_effect = lambda repo_id, folder_path, **_: place(repo_id, folder_path)
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return mock.Mock(place=place, api=api.return_value)


def small(teacher):
    return distill(
        teacher,
        STATES,
        recipe=BRIEF,
        progress=False,
    )


def same(first, second, observations):
    np.testing.assert_array_equal(first.act(observations, seed=0), second.act(observations, seed=0))


def test_a_small_teacher_travels_with_its_policy(hub):
    policy = small(load_teacher(TEACHERS / "lift"))
    policy.push_to_hub("lab/gar")
    same(GARPolicy.from_pretrained("lab/gar"), policy, STATES)
    assert hub.api.create_repo.call_args.kwargs["private"]
    folder = huggingface_hub.snapshot_download("lab/gar")
    card = huggingface_hub.ModelCard.load(f"{folder}/README.md")
    assert card.data.library_name == "gar-gym" and "| Covariance | markov |" in card.text
    with open(f"{folder}/policy.json") as file:  # noqa: PTH123
        assert str(TEACHERS) not in file.read() + card.text


def test_a_teacher_from_the_hub_is_named_with_its_commit(hub, tmp_path):
    hub.place("lab/teachers", TEACHERS)
    (policy := small(load_teacher("lab/teachers/lift"))).save(tmp_path / "policy")
    origin = json.loads((tmp_path / "policy/policy.json").read_text())["origin"]
    assert origin == {"name": "lab/teachers/lift", "options": {"revision": COMMIT}}
    same(GARPolicy.from_pretrained(tmp_path / "policy"), policy, STATES)
    policy.save_pretrained(tmp_path / "named", teacher="lab/teachers/lift")
    assert huggingface_hub.ModelCard.load(tmp_path / "named/README.md").data.base_model == "lab/teachers"
    for private in (str(TEACHERS / "lift"), "../mine.py:make"):
        with pytest.raises(ValueError, match="yours alone"):
            policy.push_to_hub("lab/gar", teacher=private)
    assert not hub.api.create_repo.called


def test_a_teacher_that_is_code_runs_only_when_allowed(markov_policy, tmp_path, capsys):
    script, marker = tmp_path / "mine.py", tmp_path / "ran"
    script.write_text(f"from tests.models import analytic_teacher\nopen({str(marker)!r}, 'w').close()")
    markov_policy.save_pretrained(folder := tmp_path / "policy", teacher=f"{script}:analytic_teacher")
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        GARPolicy.from_pretrained(folder)
    command = ["evaluate", "--policy", str(folder), "--env", "tests.models:Drift", "--episodes", "2"]
    assert main(command) == 1 and "--trust-remote-code" in capsys.readouterr().err
    same(GARPolicy.from_pretrained(folder, markov_policy.teacher), markov_policy, contexts(3))
    assert not marker.exists()
    assert main([*command, "--trust-remote-code"]) == 0 and marker.exists()


def test_a_file_cannot_trust_itself_and_a_missing_name_is_said(markov_policy, tmp_path):
    markov_policy.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not name its teacher"):
        GARPolicy.from_pretrained(tmp_path)
    manifest = json.loads((tmp_path / "policy.json").read_text())
    manifest["origin"] = {"name": "lab/model", "options": {"trust_remote_code": True}}
    (tmp_path / "policy.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="damaged.*trust_remote_code"):
        GARPolicy.from_pretrained(tmp_path)
