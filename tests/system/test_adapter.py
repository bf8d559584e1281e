"""The example's adapter, installed as a package of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def test_an_adapter_from_another_package_is_found_here_and_in_rays_workers(tmp_path):
    source = shutil.copytree(ROOT / "examples/own_adapter", tmp_path / "source")
    install = [ROOT / ".venvs/uv/bin/uv", "pip", "install", "--quiet", "--system-certs", "--no-deps"]
    subprocess.run([*install, "--python", sys.executable, "--target", tmp_path / "site", source], check=True)
    np.save(tmp_path / "states.npy", np.random.default_rng(0).normal(size=(60, 2)))
    installed = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    subprocess.run([sys.executable, "-m", "tiny_flow", "checkpoint"], check=True, **installed)

    def collect(out, *flags, options='{"execute": 3}', where=installed):
        command = [Path(sys.executable).with_name("gar"), "collect", "--teacher", "checkpoint", "--out", out]
        command += ["--teacher-kwargs", options, "--observations", "states.npy", *flags]
        return subprocess.run(command, capture_output=True, text=True, **where)

    for out, flags in {"here": [], "spread": ["--ray", "local", "--workers", "1"]}.items():
        assert (result := collect(out, *flags)).returncode == 0, result.stderr
    here, spread = (
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{out}/*")} for out in ("here", "spread")
    )
    assert here == spread and len(here) == 6
    assert "do not apply to tiny_flow: image_size" in collect("a", options='{"image_size": 8}').stderr
    assert "no adapter for a model of type 'tiny_flow'" in collect("b", where={"cwd": tmp_path}).stderr
