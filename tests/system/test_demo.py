import json

from tests.cli.test_cli import gar


def test_the_demo_trains_distils_and_plots(tmp_path, capsys):
    _, output, _ = gar(
        capsys, "demo", "--out", tmp_path, "--updates", 400, "--contexts", 150, "--episodes", 30, "--json"
    )
    rows = json.loads(output)["policies"]
    assert {"teacher", "raw one-step", "mean-only", "diagonal", "full"} <= rows.keys()
    assert all(row["success"]["estimate"] > 0.4 for row in rows.values())
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert "parameters" in gar(capsys, "info", tmp_path / "teacher")[1]
