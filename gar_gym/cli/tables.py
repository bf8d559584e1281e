"""Results as tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table


def table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Names on the left, figures on the right. Long cells fold, so that no figure is cut."""
    columns = [
        Column(text, justify="right" if n else "left", overflow="fold") for n, text in enumerate(headers)
    ]
    result = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        result.add_row(*row)
    return result


def interval(measure: Mapping[str, float] | None, form: str, factor: float = 1.0) -> str:
    if measure is None:
        return "n/a"
    estimate, low, high = (format(factor * measure[key], form) for key in ("estimate", "low", "high"))
    return f"{estimate} [{low}, {high}]"


def scores(title: str, policies: Mapping[str, Mapping[str, Any]]) -> Table:
    """Success, reward and latency, with speed relative to the first policy."""
    first = next(iter(policies.values()))
    headers = ["policy", "success %", "best reward", "ms a call", "speed"]
    rows = [
        [
            name,
            interval(row["success"], ".1f", 100),
            interval(row["best_reward"], ".3f"),
            f"{row['latency_ms']:.2f}",
            f"{first['latency_ms'] / row['latency_ms']:.1f}x",
        ]
        for name, row in policies.items()
    ]
    return table(
        f"{title}: {first['episodes'] + first.get('crashes', 0)} episodes each, with 95% intervals",
        headers,
        rows,
    )


def suite_tables(policies: Mapping[str, Mapping[str, Any]]) -> list[Table]:
    """Success by task and by group, differences from the first policy, and every crash."""

    def cell(part: Mapping[str, Any]) -> str:
        return interval(part["success"], ".1f", 100) + (
            f" ({part['crashes']} crashed)" if part["crashes"] else ""
        )

    (first_name, first), tables = next(iter(policies.items())), []
    for kind in ("task", "group"):
        if names := first.get(f"{kind}s"):
            rows = [[name, *(cell(row[f"{kind}s"][name]) for row in policies.values())] for name in names]
            tables.append(table(f"Success % by {kind}", [kind, *policies], rows))
    if gains := [
        [name, interval(row["difference"], "+.1f")] for name, row in policies.items() if row.get("difference")
    ]:
        tables.append(table("Paired by start", ["policy", f"success minus {first_name}, points"], gains))
    if crashes := [
        [name, crash["task"] or "", str(crash["index"]), crash["cause"]]
        for name, row in policies.items()
        for crash in row.get("crashed", ())
    ]:
        tables.append(
            table("Crashed, and left out of every figure", ["policy", "task", "episode", "cause"], crashes)
        )
    return tables


def errors(title: str, readouts: Mapping[str, Mapping[str, Any]]) -> Table:
    """Rows of ``moment_errors``."""

    def quartiles(values: Sequence[float] | None) -> str:
        return "{1:.2f} [{0:.2f}, {2:.2f}]".format(*values) if values else "n/a"

    rows = [
        [
            name,
            quartiles(row["mean_error"]),
            quartiles(row["sd_error"]),
            "n/a" if row["tail_ratio"] is None else f"{row['tail_ratio']:.2f}",
        ]
        for name, row in readouts.items()
    ]
    return table(
        f"{title}: median [quartiles]", ["readouts", "mean error %", "SD error %", "tail ratio"], rows
    )


def describe(result: Mapping[str, Any]) -> list[Table]:
    """Any command's result."""
    facts, tables = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2)), []
    for key, value in result.items():
        if key == "policies" and isinstance(value, Mapping):
            tables += [scores("Closed loop", value), *suite_tables(value)]
        elif key == "held_out" and value:
            tables.append(errors(f"{value['contexts']} held-out contexts", {result["covariance"]: value}))
            for name, text in _diagnosis(value).items():
                facts.add_row(name, text)
        elif key != "optimization":
            facts.add_row(key.replace("_", " "), _plain(value))
    return [facts, *tables]


def _diagnosis(held_out: Mapping[str, Any]) -> dict[str, str]:
    hollow, floor = held_out["hollow"], held_out["sd_error_floor"]
    covered = ", ".join(f"{level}% holds {share:.1f}%" for level, share in held_out["coverage"].items())
    if hollow is None:
        unsafe = "unknown: too few samples"
    else:
        places = [f"row {place['row']} (episode {place['episode']})" for place in hollow[:3]]
        unsafe = f"at {len(hollow)} of {held_out['contexts']} held-out contexts"
        unsafe += f", such as {', '.join(places)}" if places else ""
    return {
        "intervals": covered,
        "SD error floor": "n/a"
        if floor is None
        else f"{floor:.2f}%, from the reference's own sampling noise",
        "mean is unsafe": unsafe,
    }


def _plain(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_plain(part)}" for key, part in value.items())
    if isinstance(value, list):
        return f"({'; '.join(map(_plain, value))})" if value else "none"
    return "none" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
