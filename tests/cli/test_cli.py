import json
import subprocess
import sys

import numpy as np
import pytest

from gar_gym.cli import main
from tests.models import contexts

TEACHER = "tests.models:analytic_teacher"


def gar(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_collect_fit_evaluate_info(tmp_path, capsys):
    script = tmp_path / "my téacher.py"
    script.write_text("from tests.models import analytic_teacher as load\n")
    np.savez(tmp_path / "contexts.npz", observations=contexts(60), episodes=np.arange(60) // 5)
    teacher, bank, policy, out = (
        f"{script}:load",
        tmp_path / "bank",
        tmp_path / "[red]policy",
        tmp_path / "scores",
    )

    _, output, _ = gar(
        capsys,
        "collect",
        "--teacher",
        teacher,
        "--observations",
        tmp_path / "contexts.npz",
        "--out",
        bank,
        "--json",
    )
    assert json.loads(output)["contexts"] == {"fitting": 50, "tuning": 5, "evaluation": 5}
    assert "mean error %" in gar(capsys, "fit", "--bank", bank, "--out", policy, "--covariance", "full")[1]
    names = ["teacher", str(policy), f"{policy}:mean-only", "one-step"]
    evaluate = [
        "evaluate",
        "--teacher",
        TEACHER,
        "--env",
        "tests.models:Drift",
        "--episodes",
        6,
        "--out",
        out,
        "--policy",
        *names,
    ]
    assert gar(capsys, *evaluate)[0] == 0
    saved = (out / "results.json").read_bytes()
    rows = json.loads(saved)["policies"]
    assert list(rows) == names and all(row["success"] == rows["teacher"]["success"] for row in rows.values())
    assert json.loads(gar(capsys, "info", out, "--json")[1])["policies"] == rows
    assert "[red]policy" in "".join(gar(capsys, "info", policy)[1].split())

    for command in (["fit", "--bank", bank, "--out", policy], ["demo", "--out", bank]):
        status, _, error = gar(capsys, *command)
        assert status == 1 and "already exists" in error
    assert (out / "results.json").read_bytes() == saved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--teacher", "absent.py:load"], "No file absent.py"),
        (["--teacher", "absent:load"], "No module named 'absent'"),
        (["--teacher", "tests.models:load"], "no function 'load'"),
        (["--teacher", "tests.models:some_contexts"], "must return a Teacher"),
        (["--teacher", "models"], "neither module:function"),
        (["--env", "gar/Plane-v0"], "Planar"),
        (["--env-kwargs", "task=Lift"], "JSON object"),
        (["--policy", "absent"], "No policy at absent"),
        (["--device", "cuda:99"], "not available"),
        (["--episodes", "0"], "episodes must be at least 1"),
    ],
)
def test_mistakes_get_one_clear_line(capsys, arguments, message):
    status, output, error = gar(
        capsys, "evaluate", "--teacher", TEACHER, "--env", "gar/Planar-v0", *arguments
    )
    assert (status, output) == (1, "") and message in error and "Traceback" not in error


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_truncated_observations_file_is_named(tmp_path, capsys, save):
    with (tmp_path / "contexts").open("wb") as file:
        save(file, contexts(50))
        file.truncate(300)
    arguments = "--teacher", TEACHER, "--observations", tmp_path / "contexts", "--out", tmp_path / "bank"
    assert "is not a whole .npy or .npz file" in gar(capsys, "collect", *arguments)[2]


def test_help_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, gar_gym.cli; assert 'torch' not in sys.modules"], check=True
    )
