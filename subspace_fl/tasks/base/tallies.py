"""Counts by class, which add up over rows and sites, and the scores that follow from them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import permutations
from statistics import NormalDist, fmean
from typing import Any

Tally = dict[str, float]  # what one row adds to an evaluation; a name that is left out is 0

KINDS = ("found", "missed", "false")
MOST_CLASSES_PAIRED = 200  # beyond it, a count for each pair is too much to send
CONFUSIONS_SHOWN = 10
# How far above its noise a count must be, in standard deviations.
CLEAR, VISIBLE = 5, 2


def names(classes: int, *, confused: bool = True) -> list[str]:
    paired = range(classes if confused and classes <= MOST_CLASSES_PAIRED else 0)
    pairs = [f"confused {right} {picked}" for right, picked in permutations(paired, 2)]
    return [f"{kind} {place}" for place in range(classes) for kind in KINDS] + pairs


def of_pick(right: int, picked: int) -> Tally:
    if right == picked:
        return {"correct": 1, f"found {right}": 1}
    return {f"missed {right}": 1, f"false {picked}": 1, f"confused {right} {picked}": 1}


def of_sets(right: Set[tuple[int, ...]], picked: Set[tuple[int, ...]]) -> Tally:
    """Of things such as entities, each given as its class and then what else tells it apart."""
    kinds = zip(KINDS, (right & picked, right - picked, picked - right), strict=True)
    return dict(Counter(f"{kind} {thing[0]}" for kind, things in kinds for thing in things))


def overall(sums: Mapping[str, float], labels: Sequence[str], noise: float) -> dict[str, Any]:
    """The micro-averaged `f1`, `precision` and `recall`, and `by_class`'s."""
    found, missed, false = (
        sum(sums.get(f"{kind} {place}", 0) for place in range(len(labels))) for kind in KINDS
    )
    whole = max(2 * found + missed + false, 1)
    scores = {
        "f1": (f1 := share(2 * found, whole)),
        "precision": share(found, max(found + false, 1)),
        "recall": share(found, max(found + missed, 1)),
    }
    if noise:
        scores["f1_noise"] = _f1_spread(f1, whole, noise * math.sqrt(len(labels)))
    return scores | by_class(sums, labels, noise)


def _f1_spread(f1: float, whole: float, noise: float) -> float:
    return math.sqrt(4 * (1 - f1) ** 2 + 2 * f1**2) * noise / whole


def share(part: float, whole: float) -> float:
    """Noise can push it out of range."""
    return min(max(part / whole, 0.0), 1.0)


def by_class(sums: Mapping[str, float], labels: Sequence[str], noise: float) -> dict[str, Any]:
    """`macro_f1` and `by_class`, over the classes that some row has or was given.

    Each count has noise of this deviation. A class that it drowns is left out, and so is a mean
    that would lack that class.
    """
    least = VISIBLE * math.sqrt(2) * noise
    scores, f1s, variances = {}, [], []
    for place, label in enumerate(labels):
        found, missed, false = (sums.get(f"{kind} {place}", 0) for kind in KINDS)
        rows, picks = found + missed, found + false
        if rows + picks <= 0 or (noise and rows <= least):
            continue
        f1s.append(f1 := 2 * found / (rows + picks))
        variances.append(_f1_spread(f1, rows + picks, noise) ** 2)
        scores[label] = {
            "rows": round(rows),
            "precision": share(found, picks) if picks > least else None,
            "recall": share(found, rows) if rows else None,
            "f1": share(f1, 1),
        }
        if noise:
            scores[label]["recall_noise"] = noise * math.hypot(found, missed) / rows**2
    if not scores or (noise and len(scores) < len(labels)):
        return {"by_class": scores}
    spread = {"macro_f1_noise": math.sqrt(fmean(variances) / len(f1s))} if noise else {}
    return {"macro_f1": share(fmean(f1s), 1), **spread, "by_class": scores}


def confusions(
    sums: Mapping[str, float], labels: Sequence[str], noise: float
) -> list[dict[str, Any]]:
    """The commonest. Noise alone puts a pair among them in one evaluation of a hundred."""
    least = noise * NormalDist().inv_cdf(1 - 0.01 / len(labels) ** 2)
    pairs = {
        tuple(map(int, name.split()[1:])): count
        for name, count in sums.items()
        if name.startswith("confused ") and count > least
    }
    commonest = sorted(pairs, key=lambda pair: (-pairs[pair], pair))[:CONFUSIONS_SHOWN]
    return [
        {"label": labels[right], "predicted": labels[picked], "rows": round(pairs[right, picked])}
        for right, picked in commonest
    ]
