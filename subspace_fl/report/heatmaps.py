"""Figures with a cell for each pair: of clients, of a client and a label, and so on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, PowerNorm
from matplotlib.figure import Figure

from subspace_fl.report.comparison import Curve

MOST_NAMES = {"x": 80, "y": 20}
LONGEST_NAME = 26


def split(about: Mapping[str, Any] | None) -> Figure | None:
    if not about or not any(about["groups"]):
        return None
    counts = np.zeros((len(about["clients"]), len(about["groups"])))
    for client, group, count in about["counts"]:
        counts[client, group] = count
    height = 2.6 + min(2.4, 0.12 * len(counts))
    figure, axes = _grid(
        counts,
        about["groups"],
        about["clients"],
        (10.6, height),
        "training rows",
        cmap="Blues",
        norm=PowerNorm(0.5, 0),
    )
    axes.set(ylabel="client")
    return figure


def participation(curve: Curve) -> Figure | None:
    rounds = [row for row in curve if row.get("clients")]
    names = {name for row in rounds for name in (*row["clients"], *row["dropped"])}
    if not names:
        return None
    places = {name: i for i, name in enumerate(sorted(names, key=lambda name: (len(name), name)))}
    states = np.zeros((len(places), len(rounds)))
    for column, row in enumerate(rounds):
        states[[places[name] for name in row["dropped"]], column] = 2
        states[[places[name] for name in row["clients"]], column] = 1
    colours = ListedColormap(["#f2f2f2", "#33506b", "#E69F00"])
    numbers = [str(row["round"]) for row in rounds]
    size = 10.6, 1.3 + min(3.2, 0.14 * len(places))
    figure, axes = _grid(states, numbers, list(places), size, "", cmap=colours, vmin=-0.5, vmax=2.5)
    key = figure.colorbar(axes.images[0], ticks=[0, 1, 2], pad=0.015, aspect=12)
    key.set_ticklabels(["not asked", "took part", "dropped"])
    axes.set(xlabel="round", ylabel="client")
    return figure


def cosines(geometry: Mapping[str, Any]) -> Figure | None:
    names = geometry.get("clients", [])
    if len(names) < 2:
        return None
    values = np.array(geometry["update_cosines"], float)
    np.fill_diagonal(values, np.nan)  # always 1, which would wash out the rest
    reach = np.abs(np.nan_to_num(values)).max() or 1
    colours = {
        "cmap": colormaps["PuOr"].with_extremes(bad="#d9d9d9"),
        "vmin": -reach,
        "vmax": reach,
    }
    figure, axes = _grid(values, names, names, (5.2, 3.6), "cosine of movements", **colours)
    axes.set(xlabel="client", ylabel="client")
    return figure


def layer_overlaps(geometry: Mapping[str, Any]) -> Figure | None:
    cells = {}
    for layer, overlap in geometry.get("layer_overlaps", {}).items():
        name = layer.partition(".lora_A")[0]
        block = re.search(r"\.(\d+)\.(.+)", name)
        kind, depth = (block[2], int(block[1])) if block else (".".join(name.split(".")[-2:]), -1)
        if overlap is not None:
            cells[kind, depth] = overlap
    if not cells:
        return None
    kinds = list(dict.fromkeys(kind for kind, _ in cells))
    depths = sorted({depth for _, depth in cells}, key=lambda depth: (depth < 0, depth))
    values = np.array([[cells.get((kind, depth), np.nan) for depth in depths] for kind in kinds])
    columns = [str(depth) if depth >= 0 else "–" for depth in depths]
    figure, axes = _grid(values, columns, kinds, (5.2, 3.6), "basis overlap", cmap="cividis")
    axes.set(xlabel="block")
    return figure


def _grid(
    values: np.ndarray,
    columns: Sequence[str],
    rows: Sequence[str],
    size: tuple[float, float],
    quantity: str,
    **colours: Any,
) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        values,
        aspect="auto",
        interpolation="nearest",
        **colours,
    )
    if quantity:
        bar = figure.colorbar(image, label=quantity, pad=0.015)
        bar.formatter.set_useOffset(False)  # type: ignore[attr-defined]
    upright = max(map(len, columns)) > 4
    room = int(MOST_NAMES["x"] * size[0] / 10.6) // (1 if upright else 3)
    axes.set_xticks(
        *_ticks(columns, room),
        rotation=90 * upright,
        fontsize=6.5 if upright and len(columns) > 30 else 8,
    )
    axes.set_yticks(*_ticks(rows, MOST_NAMES["y"] * int(size[1]) // 4 or 8), fontsize=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure, axes


def _ticks(names: Sequence[str], most: int) -> tuple[range, list[str]]:
    """Every name if they fit, or else evenly spaced ones."""
    places = range(0, len(names), -(-len(names) // most))
    shown = [" ".join(names[place].split()) for place in places]
    return places, [n if len(n) <= LONGEST_NAME else f"{n[: LONGEST_NAME - 1]}…" for n in shown]
