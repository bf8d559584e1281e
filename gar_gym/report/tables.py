"""Results as tables of text, for the terminal, the page and files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gar_gym.distillation.accuracy import FEWEST_CONTEXTS

type Result = Mapping[str, Any]
_UNSPLIT = " No bank was given, so these contexts may be ones that were fitted to."


class Table(NamedTuple):
    """``name`` is for files. The first ``labels`` columns hold names, and the others figures."""

    name: str
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1


def number(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def interval(measure: Mapping[str, float] | None, form: str, factor: float = 1.0) -> str:
    if measure is None:
        return "n/a"
    if measure["low"] is None:
        return format(factor * measure["estimate"], form)
    estimate, low, high = (format(factor * measure[key], form) for key in ("estimate", "low", "high"))
    return f"{estimate} [{low}, {high}]"


def quartiles(values: Sequence[float] | None) -> str:
    return "{1:.2f} [{0:.2f}, {2:.2f}]".format(*values) if values else "n/a"


def error_quartiles(summary: Result, key: str) -> str:
    """Of a fit summary's errors. Format 1 kept them however few its contexts were."""
    return (
        "too few contexts"
        if summary.get("contexts", FEWEST_CONTEXTS) < FEWEST_CONTEXTS
        else quartiles(summary.get(key))
    )


def _at(values: Sequence[float] | None, place: int, form: str = ".2f") -> str:
    return number(values[place] if values else None, form)


def _diagnosis(result: Result) -> list[Table]:
    rows = [
        [
            row["group"],
            row["covariance"],
            _at(row["error"], 1),
            _at(row["control"], 1),
            _at(row["error"], 3),
            f"{_at(row['distance'], 1, '.3g')} {row['unit']}",
        ]
        for row in result["rows"]
    ]
    note = (
        f"Medians over {result['contexts']} contexts, with {result['samples']} samples each. The control is "
        f"the error that a true Gaussian shows. {len(result['flagged'])} contexts are flagged: for an error "
        f"far above it, or ({len(result['hollow'])}) because the teacher avoids its own mean."
    )
    headers = ["actions", "covariance", "error %", "control %", "90th pct. error %", "distance"]
    return [
        Table(
            "gaussianity",
            f"Sliced distance to a fitted Gaussian: {result['verdict']}",
            headers,
            rows,
            note,
            2,
        )
    ]


def _identities(result: Result) -> list[Table]:
    rows = [
        [row["identity"], quartiles(row["error"]), number(row["negative"], ".1f")] for row in result["rows"]
    ]
    note = f"Median [quartiles] over {result['contexts']} contexts. Variances are read at t = {result['t']}."
    headers = ["moment", "error %", "negative variances %"]
    return [
        Table(
            "identities",
            "Moments from the velocity field, against the teacher's samples",
            headers,
            rows,
            note,
        )
    ]


def _features(result: Result) -> list[Table]:
    forms = {"cosine": ".5f", "centred_cosine": ".5f", "change": ".2f", "norm_change": "+.2f"}
    rows = [
        [row["of"], f"{row['t']:g}", *(number(row[key], form) for key, form in forms.items())]
        for row in result["rows"]
    ]
    note = f"Means over {result['contexts']} contexts and {result['draws']} noisy inputs, each held fixed."
    headers = ["of", "t", "cosine", "centred cosine", "change %", "norm change %"]
    return [Table("features", "Change from t = 0", headers, rows, note)]


def _moments(result: Result) -> list[Table]:
    fits = result["fits"]
    rows = [
        [
            name,
            *(each for key in ("mean_error", "sd_error") for each in (quartiles(fit[key]), _at(fit[key], 3))),
        ]
        for name, fit in fits.items()
    ]
    note = (
        f"Median [quartiles] over {result['contexts']} contexts, against {result['samples']} teacher samples."
    )
    note += _UNSPLIT * (not result["held_out"])
    if result["zero_means"]:
        note += f" {result['zero_means']} contexts, whose mean is zero, are left out."
    estimates = [("independent teacher samples", result["independent"]), *fits.items()]
    tails = [
        [name, number(each["tail_ratio"], ".3f"), number(each["tail_error"], ".1f")]
        for name, each in estimates
    ]
    tables = [
        Table(
            "moments",
            "Moment errors",
            ["readouts", "mean error %", "90th pct.", "SD error %", "90th pct."],
            rows,
            note,
        ),
        Table(
            "tails",
            "The largest 1% of variances",
            ["estimate", "tail ratio", "tail error %"],
            tails,
            "A ratio of 1 is exact.",
        ),
    ]
    if rows := [[count, f"{value:.3g}"] for count, value in result["mean_stability"].items()]:
        title = f"The mean of fewer samples, against that of {result['samples']}"
        tables.append(Table("stability", title, ["samples", "mean squared difference"], rows))
    return tables


def _covariance(result: Result) -> list[Table]:
    rows = [
        [
            f"{row['group']} ({row['unit']})",
            f"{row['gar']:.3g}",
            f"{row['fixed']:.3g}",
            interval(row["reduction"], "+.3g"),
        ]
        for row in result["rows"]
    ]
    note = f"Mean sliced distance to the teacher, over {result['contexts']} contexts. Lower is better."
    note += _UNSPLIT * (not result["held_out"])
    return [
        Table(
            "covariance",
            "GAR against a fixed covariance",
            ["actions", "GAR", "fixed", "reduction"],
            rows,
            note,
        )
    ]


def _refits(name: str, title: str, keys: Sequence[str]) -> Callable[[Result], list[Table]]:
    def build(result: Result) -> list[Table]:
        rows = [
            [
                *(str(row[key]) for key in keys),
                quartiles(row["mean_error"]),
                quartiles(row["sd_error"]),
                number(row["tail_ratio"], ".3f"),
            ]
            for row in result["rows"]
        ]
        return [
            Table(
                name,
                title,
                [*keys, "mean error %", "SD error %", "tail ratio"],
                rows,
                "Median [quartiles].",
                2,
            )
        ]

    return build


def _diversity(result: Result) -> list[Table]:
    rows = [
        [
            f"{100 * row['threshold']:g} cm",
            row["measure"],
            row["policy"],
            f"{row['entropy']:.3f}",
            interval(row["difference"], "+.3f"),
        ]
        for row in result["rows"]
    ]
    successes = ", ".join(f"{name} {count}" for name, count in result["successes"].items())
    note = f"{result['runs']} runs from each of {result['scenes']} starts, failures included."
    note += f" Successes: {successes}."
    thresholds = sorted({row["threshold"] for row in result["counts"]})
    middle = thresholds[len(thresholds) // 2]

    def counts(measure: str, key: str) -> list[list[str]]:
        return [
            [
                str(row["scene"]),
                row["policy"],
                "; ".join(f"{label}: {n}" for label, n in row[key].items()) or "none",
            ]
            for row in result["counts"]
            if (row["threshold"], row["measure"]) == (middle, measure)
        ]

    headers = ["threshold", "measure", "policy", "entropy, bits", "minus the first policy"]
    return [
        Table("diversity", "The order in which objects move", headers, rows, note, 3),
        *(
            Table(
                name, f"{title} {100 * middle:g} cm", ["scene", "policy", "counts"], counts(*which), labels=3
            )
            for name, title, which in (
                ("choices", "The first object to move", ("first choice", "counts")),
                ("orders", "In successful runs, the order of moving", ("full order", "successful")),
            )
        ),
    ]


def fit_summaries(policies: Mapping[str, Result]) -> Table:
    """From each policy's ``policy.json``."""
    rows = []
    for name, policy in policies.items():
        summary, held_out = policy["summary"], policy["summary"].get("held_out") or {}
        errors = (error_quartiles(held_out, key) for key in ("mean_error", "sd_error"))
        counts = (number(summary.get(key), ",") for key in ("fitting_contexts", "teacher_samples"))
        kind, mixture = policy["readouts"]["covariance"], policy["readouts"].get("mixture")
        kind = f"{kind}, in a mixture of {mixture['components']}" if mixture else kind
        rows.append([name, summary.get("recipe", ""), kind, *counts, *errors])
    headers = ["policy", "recipe", "covariance", "contexts", "teacher samples", "mean error %", "SD error %"]
    note = "The single Gaussian against the bank's held-out samples, whose noise inflates the SD error."
    return Table("fits", "Fits", headers, rows, note, 3)


ANALYSES: dict[str, Callable[[Result], list[Table]]] = {
    "diagnosis": _diagnosis,
    "moments": _moments,
    "covariance": _covariance,
    "sweep": _refits("sweep", "Fewer contexts, and fewer samples", ("contexts", "samples")),
    "losses": _refits("losses", "The variance loss", ("loss", "seed")),
    "identities": _identities,
    "features": _features,
    "diversity": _diversity,
}
