"""An evaluation's results as tables."""

from __future__ import annotations

from collections.abc import Mapping

from gar_gym.report.tables import Result, Table, interval, number


def closed_loop(policies: Mapping[str, Result]) -> list[Table]:
    """Success, reward and latency; success by task and by group; differences; and every crash."""
    if not policies:
        return []
    first_name, first = next(iter(policies.items()))
    tables = [_overall(policies)]
    for kind in ("task", "group"):
        if len(names := first.get(f"{kind}s", ())) > 1:
            rows = [
                [name, *(_with_crashes(row[f"{kind}s"][name]) for row in policies.values())] for name in names
            ]
            tables.append(Table(f"{kind}s", f"Success % by {kind}", [kind, *policies], rows))
    if compared := {name: row for name, row in policies.items() if row.get("difference")}:
        rows = [
            [name, interval(row["difference"], "+.1f"), f"{crashes(row)} against {crashes(first)}"]
            for name, row in compared.items()
        ]
        is_paired = all(row.get("paired", True) for row in compared.values())
        title = "Paired by start" if is_paired else "Not paired: the environment ignores its seed"
        tables.append(
            Table("differences", title, ["policy", f"success minus {first_name}, points", "crashed"], rows)
        )
    crashed = [(name, crash) for name, row in policies.items() for crash in row.get("crashed", ())]
    if rows := [[name, crash["task"] or "", str(crash["index"]), crash["cause"]] for name, crash in crashed]:
        title = "Crashed, and counted as failures"
        tables.append(Table("crashes", title, ["policy", "task", "episode", "cause"], rows, labels=4))
    return tables


def crashes(row: Result) -> int:
    return row.get("crashes", 0)


def attempted(row: Result) -> int:
    return row["episodes"] + crashes(row)


def _overall(policies: Mapping[str, Result]) -> Table:
    baseline, sizes = (
        next(iter(policies.values()))["latency_ms"],
        {attempted(row) for row in policies.values()},
    )
    rows = [
        [
            name,
            interval(row["success"], ".1f", 100),
            f"{crashes(row)} of {attempted(row)}",
            interval(row["best_reward"], ".3f"),
            number(ms := row["latency_ms"], ".2f"),
            f"{baseline / ms:.1f}x" if baseline and ms else "n/a",
        ]
        for name, row in policies.items()
    ]
    each = f"{min(sizes)} episodes each" if len(sizes) == 1 else f"{min(sizes)} to {max(sizes)} episodes"
    headers = ["policy", "success %", "crashed", "best reward", "ms a call", "speed"]
    return Table("success", f"Closed loop: {each}, with 95% intervals", headers, rows)


def _with_crashes(part: Result) -> str:
    return interval(part["success"], ".1f", 100) + (f" ({crashes(part)} crashed)" if crashes(part) else "")
