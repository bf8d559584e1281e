import json

from tests.cli.test_cli import gar


def test_the_demo_trains_distils_and_plots(tmp_path, capsys):
    _, output, _ = gar(
        capsys, "demo", "--out", tmp_path, "--updates", 800, "--contexts", 600, "--episodes", 100, "--json"
    )
    rows = json.loads(output)["policies"]
    assert {"teacher", "raw one-step", "mean-only", "diagonal", "full"} <= rows.keys()
    success = {name: row["success"]["estimate"] for name, row in rows.items()}
    assert (
        min(success["teacher"], success["mixture"]) > max(success["raw one-step"], success["diagonal"]) + 0.15
    )
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert "parameters" in gar(capsys, "info", tmp_path / "teacher")[1]
