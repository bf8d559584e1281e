"""The three answers that open a report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gar_gym.report.closed_loop import attempted, crashes
from gar_gym.report.runs import Finding
from gar_gym.report.tables import interval


class Answer(NamedTuple):
    question: str
    value: str
    detail: str


def answers(found: Sequence[Finding]) -> list[Answer]:
    return [*_against_the_teacher(found), _gaussianity(found)]


def _against_the_teacher(found: Sequence[Finding]) -> list[Answer]:
    """From the first evaluation that has both the teacher and a GAR."""
    for finding in (each for each in found if each.kind == "results"):
        rows = finding.content["policies"]
        teacher, gar = (
            next((n for n in rows if rows[n].get("kind") == kind), None)
            for kind in ("TeacherPolicy", "GARPolicy")
        )
        if teacher is None or gar is None:
            continue
        ours, theirs = rows[gar], rows[teacher]
        speed = Answer("Speed gained", "not measured", "Run gar evaluate with both policies.")
        if ours["latency_ms"] and theirs["latency_ms"]:
            speed = Answer(
                "Speed gained",
                f"{theirs['latency_ms'] / ours['latency_ms']:.1f}×",
                f"{ours['latency_ms']:.2f} ms a call, against {theirs['latency_ms']:.2f} ms. Device: "
                f"{finding.content['device']}.",
            )
        if not (ours["success"] and theirs["success"]):
            rewards = [interval(row["best_reward"], ".3f") for row in (ours, theirs)]
            detail = f"No success is reported. Best reward: {gar} {rewards[0]}, the teacher {rewards[1]}."
            return [Answer("Success kept", "n/a", detail), speed]
        rate, full = ours["success"]["estimate"], theirs["success"]["estimate"]
        detail = f"{gar} succeeds in {rate:.1%} of {attempted(ours)} episodes, and the teacher in {full:.1%}."
        if teacher == next(iter(rows)) and ours.get("difference"):
            detail += f" Difference: {interval(ours['difference'], '+.1f')} points."
        if crashes(ours) or crashes(theirs):
            detail += f" {crashes(ours)} of its episodes crashed, and {crashes(theirs)} of the teacher's."
        # The teacher's crashes would raise the ratio.
        return [
            Answer("Success kept", f"{rate / full:.0%}" if full and not crashes(theirs) else "n/a", detail),
            speed,
        ]
    advice = "Run gar evaluate with the teacher and a policy."
    return [Answer(question, "not measured", advice) for question in ("Success kept", "Speed gained")]


def _gaussianity(found: Sequence[Finding]) -> Answer:
    result = next((each.content for each in found if each.kind == "diagnosis"), None)
    if result is None:
        return Answer("How Gaussian", "not measured", "Run gar diagnose.")
    detail = f"{len(result['flagged'])} of {result['contexts']} contexts are flagged."
    if rows := [row for row in result["rows"] if row["covariance"] == "full" and row["error"]]:
        worst = max(rows, key=lambda row: row["error"][3] - row["control"][3])
        (_, median, _, high), (_, usual, _, usual_high) = worst["error"], worst["control"]
        detail += (
            f" The error in {worst['group']} is {median:.1f}% of the command at the median and "
            f"{high:.1f}% at "
            f"the 90th percentile, where a true Gaussian shows {usual:.1f}% and {usual_high:.1f}%."
        )
    return Answer("How Gaussian", result["verdict"], detail)
