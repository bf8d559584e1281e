"""Results as figures. Each builder yields a name for files, a caption and the figure."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gar_gym.evaluation import Interval
from gar_gym.report.closed_loop import crashes

BLUE, GREEN, GREY, RED = "#0072B2", "#009E73", "#777777", "#D55E00"
COLOURS = BLUE, RED, GREEN, "#CC79A7", "#E69F00", "#56B4E9"
type Result = Mapping[str, Any]
Figures = Iterator[tuple[str, str, Figure]]


def text(name: str, width: int = 28) -> str:
    """A user's name, so that Matplotlib neither reads it as mathematics nor hides it from a legend."""
    name = name if len(name) <= 3 * width else f"…{name[-3 * width :]}"  # paths differ at their ends
    escaped = textwrap.fill(name, width).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def panels(count: int, height: float = 3.2, **options: Any) -> tuple[Figure, list[Axes]]:
    """Up to two in a row, so that they stay legible on a narrow screen."""
    columns = min(count, 2)
    rows = -(-count // columns)
    figure = Figure(figsize=(5.5 if count == 1 else 8.4, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[count:]:
        axes.remove()
    return figure, grid[:count]


def _results(result: Result) -> Figures:
    if not (policies := result["policies"]):
        return
    is_timed = any(row["latency_ms"] for row in policies.values())
    figure, (left, *others) = panels(1 + is_timed, 0.9 + 0.36 * len(policies), sharey=True)
    has_success = any(row["success"] and row["episodes"] for row in policies.values())
    measure, factor = ("success", 100) if has_success else ("best_reward", 1)
    scores = [
        [row[measure][key] if row[measure] else np.nan for row in policies.values()]
        for key in Interval._fields
    ]
    (estimate, low, high), places = factor * np.array(scores), np.arange(len(policies))
    left.errorbar(
        estimate, places, xerr=np.abs([estimate - low, high - estimate]), fmt="o", color=BLUE, capsize=3
    )
    left.set(xlabel="success (%)" if has_success else "best reward", ylim=(len(policies) - 0.5, -0.5))
    labels = [
        text(name, 34) + f" ({crashes(row)} crashed)" * bool(crashes(row)) for name, row in policies.items()
    ]
    left.set_yticks(places, labels)
    for right in others:
        bars = right.barh(places, [row["latency_ms"] or np.nan for row in policies.values()], 0.6, color=BLUE)
        right.bar_label(bars, fmt="%.2f", padding=3)
        right.set_xlabel("one call (ms)")
        right.margins(x=0.15)
    yield "success", f"Each policy's score, with its 95% interval{', and its latency' * is_timed}.", figure


def _diagnosis(result: Result) -> Figures:
    groups = list(dict.fromkeys(row["group"] for row in result["rows"]))
    figure, grid = panels(len(groups))
    for row in result["rows"]:
        axes, colour = grid[groups.index(row["group"])], BLUE if row["covariance"] == "full" else RED
        for key, style in (("error", "-"), ("control", ":")):
            if values := sorted(value for value in row["contexts"][key] if value > 0):
                label = row["covariance"] + (" control" if key == "control" else "")
                axes.step(
                    values,
                    np.linspace(0, 100, len(values) + 1)[1:],
                    style,
                    where="post",
                    color=colour,
                    label=label,
                )
                axes.set_xscale("log")
        axes.set(
            title=text(row["group"]),
            xlabel="sliced distance (% of command size)",
            ylabel="contexts below (%)",
        )
    if grid[0].lines:
        grid[0].legend(frameon=False, fontsize="small")
    yield (
        "gaussianity",
        "A teacher is as good as Gaussian where a solid line lies on its dotted control.",
        figure,
    )


def _moments(result: Result) -> Figures:
    fits = {name: fit for name, fit in result["fits"].items() if fit["calibration"]}
    if not fits:
        return
    figure, grid = panels(len(fits))
    for axes, (name, fit) in zip(grid, fits.items(), strict=True):
        x, y = fit["scatter"]
        axes.scatter(x, y, s=2, color=GREY, alpha=0.25, linewidths=0, rasterized=True)
        for label, estimate, colour in (
            ("independent samples", result["independent"], RED),
            ("readouts", fit, BLUE),
        ):
            target, low, middle, high = np.transpose(estimate["calibration"])
            axes.plot(target, middle, color=colour, label=label)
            axes.fill_between(target, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.plot(target[[0, -1]], target[[0, -1]], "k--", linewidth=0.8)
        axes.set(title=text(name), xscale="log", yscale="log", xlabel="teacher's variance", ylabel="estimate")
    grid[0].legend(frameon=False, fontsize="small")
    yield (
        "calibration",
        "Medians and 10–90% bands of the estimated variances. The dashed line is exact.",
        figure,
    )

    curves = {
        name: fit["convergence"].get("covariance") or fit["convergence"].get("network")
        for name, fit in fits.items()
    }
    if curves := {name: curve for name, curve in curves.items() if curve}:
        figure, grid = panels(len(curves), 2.6)
        for axes, (name, curve) in zip(grid, curves.items(), strict=True):
            updates = np.linspace(0, curve["updates"], len(curve["tuning_losses"]))
            axes.plot(updates[1:], curve["tuning_losses"][1:], ".-", color=BLUE)
            axes.axvline(curve["selected_update"], color=GREY, linestyle=":")
            axes.set(title=text(name), xlabel="updates", ylabel="tuning loss")
        yield (
            "convergence",
            "The loss on tuning contexts. The dotted line is the checkpoint that was kept.",
            figure,
        )


def _sweep(result: Result) -> Figures:
    figure, grid = panels(2, sharey=True)
    for axes, varied, held in zip(grid, ("contexts", "samples"), ("samples", "contexts"), strict=True):
        rows = [
            row
            for row in result["rows"]
            if row[held] == max(each[held] for each in result["rows"]) and row["sd_error"]
        ]
        for key, label, colour in (("mean_error", "mean", BLUE), ("sd_error", "SD", RED)):
            axes.plot(
                [row[varied] for row in rows], [row[key][1] for row in rows], "o-", color=colour, label=label
            )
        axes.set(xscale="log", xlabel="fitting contexts" if varied == "contexts" else "samples a context")
        axes.set_xticks([row[varied] for row in rows], [f"{row[varied]:,}" for row in rows])
        axes.minorticks_off()
    grid[0].set(ylabel="median error (%)", ylim=(0, None))
    grid[0].legend(frameon=False)
    yield "sweep", "Errors when the same bank is fitted with less.", figure


def _losses(result: Result) -> Figures:
    figure, (axes,) = panels(1)
    for loss, colour in zip(dict.fromkeys(row["loss"] for row in result["rows"]), COLOURS, strict=False):
        rows = [row for row in result["rows"] if row["loss"] == loss and row["sd_error"]]
        axes.plot(
            [row["sd_error"][1] for row in rows],
            [row["tail_ratio"] for row in rows],
            "o",
            color=colour,
            label=loss,
        )
    axes.set(xlabel="median SD error (%)", ylabel="tail ratio")
    axes.legend(frameon=False)
    yield "losses", "Typical error against the largest variances, with a point for each seed.", figure


def _features(result: Result) -> Figures:
    figure, (left, right) = panels(2)
    for name, colour in zip(dict.fromkeys(row["of"] for row in result["rows"]), COLOURS, strict=False):
        rows = [row for row in result["rows"] if row["of"] == name]
        for axes, key, start in ((left, "cosine", 1), (right, "change", 0)):
            axes.plot(
                [0, *(row["t"] for row in rows)],
                [start, *(row[key] for row in rows)],
                "o-",
                color=colour,
                label=name,
            )
    left.set(xlabel="t", ylabel="cosine with t = 0")
    right.set(xlabel="t", ylabel="change from t = 0 (%)")
    left.legend(frameon=False)
    yield "features", "The same context and noisy input, at later times.", figure


def _diversity(result: Result) -> Figures:
    thresholds = sorted({row["threshold"] for row in result["rows"]})
    figure, grid = panels(2, sharey=True)
    for axes, measure in zip(grid, ("first choice", "full order"), strict=True):
        rows = [
            r
            for r in result["rows"]
            if (r["threshold"], r["measure"]) == (thresholds[len(thresholds) // 2], measure)
        ]
        for number, row in enumerate(rows):
            places = np.arange(result["scenes"]) + 0.8 * (number + 0.5) / len(rows) - 0.4
            bars = axes.bar(
                places,
                row["scenes"],
                0.8 / len(rows),
                color=COLOURS[number % len(COLOURS)],
                label=text(row["policy"]),
            )
            axes.bar_label(bars, fmt="%.2f", fontsize="small")
        axes.set(title=measure, xlabel="scene", xticks=range(result["scenes"]))
    grid[0].set(
        ylabel="entropy (bits)", ylim=(0, max(1.1, 1.4 * max(max(row["scenes"]) for row in result["rows"])))
    )
    grid[0].legend(frameon=False, fontsize="small")
    yield "diversity", "How varied the order of movement is, from one start.", figure


def _finetuning(result: Result) -> Figures:
    if curve := result["curve"]:
        figure, (left, right) = panels(2)
        steps = [point["steps"] for point in curve]
        for axes, key, label in (
            (left, "reward", "mean return of recent episodes"),
            (right, "prior_kl", "KL to the prior (nats)"),
        ):
            axes.plot(steps, [point[key] for point in curve], color=BLUE)
            axes.set(xlabel="simulator steps", ylabel=label)
            axes.locator_params("x", nbins=4)
        yield (
            "learning",
            "Fine-tuning by PPO. Training may explore more widely than the tuned policy acts.",
            figure,
        )


FIGURES: dict[str, Callable[[Result], Figures]] = {
    "results": _results,
    "diagnosis": _diagnosis,
    "moments": _moments,
    "sweep": _sweep,
    "losses": _losses,
    "features": _features,
    "diversity": _diversity,
    "finetuning": _finetuning,
}
