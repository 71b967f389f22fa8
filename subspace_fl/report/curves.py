"""Line figures: a metric by round, by bytes or by a config key, with bands over seeds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from subspace_fl.report.comparison import YARDSTICKS, Curve, Result

# Okabe and Ito's and Paul Tol's colour-blind-safe colours. Markers repeat the distinction.
LOOKS = {
    "subspace-reg": ("#D55E00", "o"),
    "fedavg": ("#0072B2", "s"),
    "fedsvd": ("#009E73", "^"),
    "svd-redistribute": ("#CC79A7", "D"),
    "fedprox": ("#56B4E9", "v"),
    "ffa-lora": ("#E69F00", "P"),
    "rolora": ("#882255", "X"),
    "flexlora": ("#332288", "<"),
    "fedrot-lora": ("#999933", ">"),
    "centralized": ("#000000", ""),
    "head-only": ("#44AA99", ""),
    "local-only": ("#888888", ""),
}
SPARE_COLOURS = np.array(list(product(np.linspace(0.1, 0.85, 6), repeat=3)))
DASHES = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 4)))


@dataclass(frozen=True)
class Series:
    label: str
    look: dict[str, Any]
    curves: Sequence[Curve]  # one for each seed


class Looks:
    """A method has one colour in a report, and shares it with none. Variations differ in dashes."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(dict.fromkeys(names))
        self._own = {name: LOOKS[name] for name in names if name in LOOKS}
        for number, name in enumerate(name for name in names if name not in LOOKS):
            taken = [colour for colour, _ in self._own.values()]
            marker = "" if name in YARDSTICKS else "*hp"[number % 3]
            self._own[name] = _furthest_from(["white", "black", *taken]), marker

    def of(self, name: str, variation: int = 0) -> dict[str, Any]:
        colour, marker = self._own[name]
        dashes = DASHES[(variation + (not marker)) % len(DASHES)]
        return {"color": colour, "marker": marker, "markersize": 3.5, "linestyle": dashes}


def _furthest_from(colours: Sequence[str]) -> str:
    gaps = np.linalg.norm(SPARE_COLOURS[:, None] - [to_rgb(c) for c in colours], axis=2)
    return to_hex(SPARE_COLOURS[gaps.min(1).argmax()])


def quantity_look(index: int) -> dict[str, Any]:
    """For lines that are quantities of one run, which must not look like methods."""
    return {"color": colormaps["cividis"](0.75 * (index % 2)), "linestyle": DASHES[index // 2]}


def by_round(
    lines: Sequence[tuple[Series, str]], ylabel: str, *, by_bytes: bool = False
) -> Figure | None:
    """Each line is a series and the metric to draw for it. A single round gives no figure."""
    figure, axes = _figure()
    longest = 0
    for series, key in lines:
        points = defaultdict(list)
        for curve in series.curves:
            sent = accumulate(
                (row.get("bytes_up", 0) + row.get("bytes_down", 0)) / 1e6 for row in curve
            )
            for row, megabytes in zip(curve, sent, strict=True):
                if row.get(key) is not None:
                    points[row["round"]].append((megabytes if by_bytes else row["round"], row[key]))
        if not points:
            continue
        longest = max(longest, len(points))
        if len(series.curves[0]) == 1 and not series.look["marker"]:  # a yardstick without rounds
            level = np.mean([value for _, value in points[max(points)]])
            axes.axhline(level, label=series.label, **series.look)
        else:
            _band(axes, [points[number] for number in sorted(points)], series.label, series.look)
    if longest < 2:
        return None
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=not by_bytes, steps=[1, 2, 5, 10]))
    return _finish(figure, axes, "megabytes sent, up and down" if by_bytes else "round", ylabel)


def by_value(
    rows: Sequence[Result], varied: str, key: str, ylabel: str, *, log: bool = False
) -> Figure | None:
    """A final figure of each method against the one numeric key that was varied."""
    names = list(dict.fromkeys(row.name for row in rows))
    figure, axes = _figure()
    looks = Looks(names)
    for name in names:
        own = sorted((row for row in rows if row.name == name), key=lambda row: row.varied[varied])
        points = [
            [(row.varied[varied], value) for value in row.values(key).values()] for row in own
        ]
        if points := [point for point in points if point]:
            _band(axes, points, name, looks.of(name))
    values = sorted({row.varied[varied] for row in rows})
    positive = [value for value in values if value > 0]
    if positive and positive[-1] >= 20 * positive[0]:
        axes.set_xscale("symlog", linthresh=positive[0], linscale=0.6)  # has room for 0
        axes.minorticks_off()
        axes.autoscale_view()
    axes.set_xticks(values, [f"{value:g}" for value in values])
    if log and axes.lines:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    return _finish(figure, axes, varied, ylabel)


def final_scores(rows: Sequence[Result], key: str) -> Figure | None:
    """A line for each row, best on top: its mean, and each seed's own score."""
    scored = [(row, list(row.values(key).values())) for row in rows if row.values(key)]
    if len(scored) < 2:
        return None
    looks = Looks(row.name for row in rows)
    scored.sort(key=lambda pair: float(np.mean(pair[1])), reverse=key == "loss")
    figure = Figure((5.2, max(2.0, 0.8 + 0.26 * len(scored))), layout="constrained")
    axes = figure.subplots()
    for place, (row, values) in enumerate(scored):
        look = looks.of(row.name)
        axes.plot(values, [place] * len(values), "|-", color=look["color"], alpha=0.6, lw=1)
        axes.plot(np.mean(values), place, marker=look["marker"] or "o", color=look["color"])
        axes.annotate(
            f"{np.mean(values):.3f}",
            (max(values), place),
            (6, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
        )
    axes.set_yticks(range(len(scored)), [row.label for row, _ in scored])
    axes.set(xlabel=f"final {key}", xmargin=0.14)
    axes.grid(axis="x")
    return figure


def _figure() -> tuple[Figure, Axes]:
    figure = Figure((5.2, 3.0), layout="constrained")
    return figure, figure.subplots()


def _band(
    axes: Axes, points: Sequence[Sequence[tuple[float, float]]], label: str, look: Any
) -> None:
    """`points` holds, for each step along the line, each seed's (x, y)."""
    x, mean = np.array([np.mean(seeds, axis=0) for seeds in points]).T
    spread = np.array([np.std([y for _, y in s], ddof=1) if len(s) > 1 else 0 for s in points])
    marks = {"markevery": max(1, len(x) // 8)} | ({"marker": "o"} if len(x) == 1 else {})
    on_top = 3 if label.startswith("subspace-reg") else 2
    axes.plot(x, mean, label=label, zorder=on_top, **look | marks)
    if spread.any():
        axes.fill_between(x, mean - spread, mean + spread, color=look["color"], alpha=0.07, lw=0)


def _finish(figure: Figure, axes: Axes, xlabel: str, ylabel: str) -> Figure | None:
    if not axes.lines:
        return None
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(axis="y")
    if axes.get_yscale() == "linear":
        axes.ticklabel_format(axis="y", useOffset=False)
    if len(axes.lines) > 1:
        labels = [str(line.get_label()) for line in axes.lines]
        longest = max(map(len, labels))
        columns = 3 if longest <= 20 else 2 if longest <= 34 else 1
        figure.set_figheight(3.0 + 0.17 * -(-len(labels) // columns))
        figure.legend(axes.lines, labels, loc="outside lower center", ncols=columns, fontsize=8)
    return figure
