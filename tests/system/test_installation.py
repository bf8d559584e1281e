"""Installed as a stranger would, outside the checkout: the oldest versions that we claim, and the newest."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = ROOT / ".venvs/uv/bin/uv"
EXTRAS = "gar-gym[sb3,serve]"


def python_of(version):
    """pyenv's, if it has that version; otherwise uv finds or fetches one."""
    found = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    return found[-1] if found else version


def install(source, version, folder):
    def uv(*arguments):
        subprocess.run([UV, "--quiet", "--system-certs", *arguments], check=True, cwd=folder)

    uv("venv", "--python", python_of(version), "env")
    if source == "git":
        uv("pip", "install", "--python", "env", f"{EXTRAS} @ git+{ROOT.as_uri()}")
        return
    tree = shutil.copytree(
        ROOT, folder / "tree", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    uv("build", "--wheel", "--python", "env", "--out-dir", ".", tree)
    extras = ["--extra", "sb3", "--extra", "serve"]
    uv(
        "pip",
        "install",
        "--python",
        "env",
        "--resolution",
        "lowest-direct",
        "-r",
        tree / "pyproject.toml",
        *extras,
    )
    uv("pip", "install", "--python", "env", *folder.glob("*.whl"))
    shutil.rmtree(tree)


@pytest.mark.parametrize(
    ("source", "version", "numpy", "kind", "horizon"),
    [("wheel", "3.12", "1.26", "UNet", 8), ("git", "3.15", "2.", "OneAction", 1)],
)
def test_a_new_user_can_do_everything(source, version, numpy, kind, horizon, tmp_path):
    install(source, version, tmp_path)
    shutil.copy(Path(__file__).with_name("strangers.py"), tmp_path / "mine.py")
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": ""}, "text": True}

    def python(code):
        return subprocess.check_output(["env/bin/python", "-c", code], **outside)

    def gar(*arguments):
        return json.loads(
            subprocess.check_output(["env/bin/gar", *arguments, "--json", "--traceback"], **outside)
        )

    assert python(
        f"import mine, numpy; mine.train({kind!r}, {horizon}); print(numpy.__version__)"
    ).startswith(numpy)
    teacher = (
        "--teacher",
        "mine.py:teacher",
        "--teacher-kwargs",
        json.dumps({"kind": kind, "horizon": horizon}),
    )
    data, scene = (*teacher, "--observations", "mine.py:observations"), ("--env", "mine.py:make_env")
    diagnosis = gar("diagnose", *data, "--contexts", "10", "--out", "run")["analyses"]["diagnosis"]
    assert diagnosis["verdict"] == "near Gaussian"
    gar("collect", *data, "--out", "run/bank")
    gar("fit", "--bank", "run/bank", "--out", "run/policy")
    scores = gar("evaluate", *teacher, *scene, "--policy", "teacher", "run/policy", "--out", "run/scores")
    theirs, ours = (row["success"]["estimate"] for row in scores["policies"].values())
    assert ours >= theirs - 0.1 > 0.5
    named = "--policy", "run/policy", "--trust-remote-code"
    tuned = gar("finetune", *named, *scene, "--steps", "1", "--out", "run/ppo")["policy"]
    serve = ["env/bin/gar", "serve", "--policy", tuned, "--trust-remote-code", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, **outside) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            assert (
                gar("evaluate", *scene, "--policy", url, "--episodes", "20")["policies"][url]["success"][
                    "high"
                ]
                > 0.5
            )
        finally:
            server.kill()
    assert (tmp_path / gar("report", "run")["path"]).is_file()
    python(
        "import gar_gym, mine, numpy\n"
        "policy = gar_gym.GARPolicy.from_pretrained('run/policy', trust_remote_code=True)\n"
        "policy.save_pretrained('shared')\n"
        "chunks = [each.act(mine.observations()[0], seed=0) for each in (policy, policy.compile())]\n"
        "numpy.testing.assert_allclose(*chunks, atol=1e-5)"
    )
    if source == "wheel":  # the newest torch has no TorchScript
        python("import mine; mine.use_a_scripted_offset()")
    shutil.rmtree(tmp_path / "env")  # several gigabytes
