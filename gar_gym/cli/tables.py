"""Results as tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from gar_gym.report import tables as report_tables
from gar_gym.report.closed_loop import closed_loop
from gar_gym.report.tables import ANALYSES, error_quartiles, interval


def table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Names on the left, figures on the right. Long cells fold, so that no figure is cut."""
    columns = [
        Column(text, justify="right" if n else "left", overflow="fold") for n, text in enumerate(headers)
    ]
    result = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        result.add_row(*row)
    return result


def shown(built: report_tables.Table) -> Table:
    result = table(built.title, built.headers, built.rows)
    result.caption, result.caption_justify = built.note, "left"
    return result


def errors(title: str, readouts: Mapping[str, Mapping[str, Any]]) -> Table:
    """Rows of ``moment_errors``."""

    rows = [
        [
            name,
            *(error_quartiles(row, key) for key in ("mean_error", "sd_error")),
            "n/a" if row["tail_ratio"] is None else f"{row['tail_ratio']:.2f}",
        ]
        for name, row in readouts.items()
    ]
    return table(
        f"{title}: median [quartiles]", ["readouts", "mean error %", "SD error %", "tail ratio"], rows
    )


def describe(result: Mapping[str, Any]) -> list[Table]:
    """Any command's result."""
    facts, tables = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2)), list[Table]()
    for key, value in result.items():
        if key == "policies" and isinstance(value, Mapping):
            tables += map(shown, closed_loop(value))
        elif key == "timings":
            tables += [each for timing in value for each in _timing(timing)]
        elif key == "analyses":
            tables += [shown(each) for name, found in value.items() for each in ANALYSES[name](found)]
        elif key == "held_out" and value:
            title = f"{value['contexts']} {value.get('split', 'held-out')} contexts"
            tables.append(errors(title, {result["covariance"]: value}))
            for name, text in _diagnosis(value).items():
                facts.add_row(name, text)
        elif key == "component_fit":
            verdict = "" if value["kept"] else ", which is too little gain: this is a single Gaussian"
            facts.add_row("components' error", f"{value['error_share']:.0%} of the mean's{verdict}")
        elif key == "temperature_trial":
            scores = value["scores"]
            rows = [[name, *(f"{score:,.3f}" for score in each.values())] for name, each in scores.items()]
            headers = ["temperature", *(name.replace("_", " ") for name in scores["1"])]
            tables.append(table(f"{value['episodes']} episodes at each temperature", headers, rows))
        elif key != "optimization":
            facts.add_row(key.replace("_", " "), _plain(value))
    return [facts, *tables]


def _timing(timing: Mapping[str, Any]) -> list[Table]:
    calls, stages = timing["calls"], timing["stages"]
    forms = {key: ".2f" for key in calls[0] if key not in ("call", "rounds", "busy")}
    rows = [[row["call"], *(interval(row[key], form) for key, form in forms.items())] for row in calls]
    kind = "the machine was busy, so the least disturbed" if calls[0]["busy"] else "medians"
    title = f"Batch {timing['batch']}: {kind} of {calls[0]['rounds']} rounds"
    title += ", with 95% intervals" * (calls[0]["ms"]["low"] is not None)
    split = [[name, *(f"{ms:.2f}" for ms in each.values())] for name, each in stages.items()]
    return [
        table(title, ["call", "ms", "× as shipped", "× optimised"], rows),
        table("Uncompiled, in ms", ["call", *stages["act"]], split),
    ]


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
