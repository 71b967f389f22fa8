"""Whether a site is better off than alone: the table of its two views, and the verdict."""

import math
from collections.abc import Mapping
from statistics import fmean

from subspace_fl.report.layout import aligned, without_empty_columns
from subspace_fl.runs.gain import MODELS, Gain, headline

Z = 1.96
SHARES = ("accuracy", "reward_accuracy")  # of the rows, and so with a known interval
VIEWS = {"own": "own rows", "everyone": "everyone's"}


def cells(gains: Mapping[str, Gain]) -> list[list[str]]:
    """A line for each site, and a column for each model and view that any of them has."""
    metric = _metric(gains)
    lines = [["site", "rows", *(f"{view}: {m}" for view in VIEWS.values() for m in MODELS)]]
    for name, gain in gains.items():
        line = [name, str(gain.rows)]
        for view, model in ((view, model) for view in VIEWS for model in MODELS):
            score = getattr(gain, view).get(model, {}).get(metric)
            line.append("" if score is None else f"{score:.3f}")
            if score is not None and (view, model) == ("own", "alone") and metric in SHARES:
                line[-1] += " [{:.2f}, {:.2f}]".format(*interval(score, gain.rows))
        lines.append(line)
    return without_empty_columns(lines)


def verdict(gains: Mapping[str, Gain]) -> list[str]:
    """Sentences that hold each model against training alone, on the sites' own rows."""
    metric, sentences = _metric(gains), []
    for model in MODELS[1:]:
        both = [
            g for g in gains.values() if all(metric in g.own.get(m, {}) for m in ("alone", model))
        ]
        if not both:
            continue
        sides = [_side(gain, model, metric) for gain in both]
        ours, alone = (fmean(g.own[m][metric] for g in both) for m in (model, "alone"))
        if len(both) == 1:
            how = {1: "better than", 0: "no different from", -1: "worse than"}[sides[0]]
            sentences.append(f"On its own rows, the {model} model is {how} training alone.")
        else:
            sentences.append(
                f"On their own rows, the {model} model is better than training alone at "
                f"{sides.count(1)} of {len(both)} sites and worse at {sides.count(-1)}; its mean "
                f"{metric} is {ours:.3f} against {alone:.3f}."
            )
    if sentences and metric in SHARES:
        sentences.append("Better and worse mean outside the 95% interval of the accuracy alone.")
    return sentences


def caption(gains: Mapping[str, Gain]) -> str:
    return f"Each figure is the {_metric(gains)} on held-out rows."


def as_text(gains: Mapping[str, Gain], most: int = 30) -> str:
    """The verdict is on all sites, also where the table has no room for them."""
    heading, *lines = cells(gains)
    # Two lines of heading keep it narrow.
    views, _, models = zip(*(cell.rpartition(": ") for cell in heading), strict=True)
    above = [view if view not in views[:place] else "" for place, view in enumerate(views)]
    table = aligned([above, models, *lines[:most]])
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join([table, *more, caption(gains), *verdict(gains)])


def interval(accuracy: float, rows: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    middle = accuracy * rows + Z**2 / 2
    half = Z * math.sqrt(accuracy * (1 - accuracy) * rows + Z**2 / 4)
    return (middle - half) / (rows + Z**2), (middle + half) / (rows + Z**2)


def _side(gain: Gain, model: str, metric: str) -> int:
    """1 if the model is better than training alone, and −1 if it is worse."""
    ours, alone = gain.own[model][metric], gain.own["alone"][metric]
    if metric not in SHARES:
        return ((ours > alone) - (ours < alone)) * (-1 if metric == "loss" else 1)
    low, high = interval(alone, gain.rows)
    return (round(ours - high, 9) > 0) - (round(ours - low, 9) < 0)


def _metric(gains: Mapping[str, Gain]) -> str:
    scored = (s for gain in gains.values() for s in (*gain.own.values(), *gain.everyone.values()))
    return headline(scored)
