"""What a report shows, in order, and the sentence under each figure."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from textwrap import shorten

from subspace_fl.common.console import duration
from subspace_fl.report import curves, heatmaps, overview, table
from subspace_fl.report.comparison import Comparison, Result, describe, run_folders
from subspace_fl.report.curves import Series
from subspace_fl.report.page import Page, Section
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import headline

# key: (axis label, how to read it)
GEOMETRY = {
    "basis_overlap": (
        "basis overlap",
        "At 1, every client's B spans the same directions as the new global B.",
    ),
    "update_cancellation_ratio": (
        "uncancelled share",
        "At 1 the clients moved the same way; the lower it is, the more they cancelled.",
    ),
    "update_pairwise_cosine": (
        "cosine between clients' movements",
        "Above 0 the clients helped each other in that round, and below 0 they worked against "
        "each other.",
    ),
    "update_cross_terms": (
        "cross terms of the mean movement",
        "This is what pairs of clients add to the squared size of the mean movement; below 0 "
        "is cancellation.",
    ),
    "aggregation_error": (
        "aggregation error",
        "This is what the server's rule lost, as a share of what the round gained; 0 is exact.",
    ),
    "client_drift": (
        "client drift",
        "This is the squared distance that clients went from the global adapter, which μ "
        "holds down.",
    ),
}
# For one run, a figure has room for related quantities.
BESIDE = {
    "update_cancellation_ratio": {
        "update_cancellation_ratio": "this round's movement",
        "cancellation_ratio": "whole adapters",
    },
    "update_pairwise_cosine": {
        "update_pairwise_cosine": "between movements",
        "update_client_global_cosine": "movement and the mean",
        "pairwise_cosine": "between adapters",
        "client_global_cosine": "adapter and the mean",
    },
    "update_cross_terms": {
        "update_cross_terms": "cross terms",
        "update_own_terms": "each client's own",
    },
}
TABLE_NOTE = (
    "Mean ± standard deviation over seeds, after the last round. Scores are on everyone's held-out "
    "rows; those on own rows are means over the sites, each scored on its own. Tuned values and "
    "the best round are chosen on validation rows, never on the rows reported. Overlap and the "
    "uncancelled share are means over rounds. Differences are paired by seed, with a 95% t "
    "interval."
)
LONGEST_VALUE = 300


def for_run(folder: RunFolder) -> Path:
    config, curve = folder.config(), folder.metrics()
    seconds, method = folder.progress().get("seconds"), config.method.strategy
    summary = (
        f"{config.basics.model} for {config.basics.task}: {curve[-1]['round'] if curve else 0} of "
        f"{config.rules.num_server_rounds} rounds{f' in {duration(seconds)}' if seconds else ''}."
    )
    is_personal = config.schedule.classifier == "personal"
    page = Page(folder.path, "A personal model" if is_personal else f"A run of {method}", summary)
    page.sections += [overview.result(folder), overview.each_site(folder)]
    page.sections += overview.weak_classes(folder)
    page.sections += [overview.answers(folder), overview.privacy(folder)]
    series = Series(method, curves.Looks([method]).of(method), [curve])
    _learning(page, [series])
    if folder.about.get("client-count") != 1:
        _geometry(page, [series])
        _clients(page, folder, "")
    _settings(page, folder, "")
    return page.write()


def for_comparison(comparison: Comparison) -> Path:
    table.write_files(comparison)
    rows = comparison.rows
    done, planned = sum(len(r.finals) for r in rows), sum(len(r.folders) for r in rows)
    page = Page(
        comparison.folder, "A comparison of methods", f"{done} of {planned} runs have finished."
    )
    page.sections.append(Section("Results", table.cells(comparison), TABLE_NOTE))
    draw = partial(curves.final_scores, rows, comparison.metric)
    page.figure("final", draw, "The symbol is a method's mean, and each tick is one seed.")
    if comparison.failures:
        page.sections.append(Section("Failed runs", [["run", "why"], *comparison.failures.items()]))
    for varied, gains in comparison.gains().items():
        title = f"Each site ({f'{comparison.featured} {varied}'.strip()})"
        page.sections.append(overview.gains(title, gains))
    example, whose = _example(comparison)
    if example:
        config = example.config()
        page.summary = f"{config.basics.model} on {Path(config.datasets.data).name}: {page.summary}"
        page.sections += overview.weak_classes(example, f" ({whose})")
        page.sections.append(overview.privacy(example, f" ({whose})"))
    keys = rows[0].varied
    differs = any(row.varied != keys for row in rows)
    if differs and len(keys) == 1 and isinstance(next(iter(keys.values())), int | float):
        _against_key(page, comparison, *keys)
    series = _series(rows)
    federated = [line for line, row in zip(series, rows, strict=True) if not row.yardstick]
    _learning(page, series, federated)
    _geometry(page, federated)
    if example:
        _clients(page, example, whose)
        _settings(page, example, whose)
    return page.write()


def _series(rows: Sequence[Result]) -> list[Series]:
    looks = curves.Looks(row.name for row in rows)
    variations = list(dict.fromkeys(describe(row.varied) for row in rows))
    return [
        Series(
            row.label,
            looks.of(row.name, variations.index(describe(row.varied))),
            list(row.curves.values()),
        )
        for row in rows
    ]


def _example(comparison: Comparison) -> tuple[RunFolder | None, str]:
    """The one run that is shown in detail, and its name."""
    for row in sorted(comparison.rows, key=lambda r: (r.name != comparison.featured, r.yardstick)):
        for seed, path in row.folders.items():
            if folders := run_folders(path):
                return folders[0], f"{row.label}, seed {seed}"
    return None, ""


def _learning(page: Page, series: Sequence[Series], sending: Sequence[Series] = ()) -> None:
    page.sections.append(Section("Learning"))
    banded = any(len(line.curves) > 1 for line in series)
    bands = "; bands are one standard deviation over seeds." if banded else "."
    metric = headline(row for line in series for curve in line.curves for row in curve)
    for key, reading in {metric: "Higher", "loss": "Lower"}.items():
        draw = partial(curves.by_round, [(line, key) for line in series], key)
        page.figure(key, draw, f"{reading} is better, on rows that no client trained on{bands}")
    draw = partial(
        curves.by_round, [(line, metric) for line in sending or series], metric, by_bytes=True
    )
    page.figure(
        f"{metric}-by-bytes", draw, "A line further left reaches the same score with less traffic."
    )
    draw = partial(
        curves.by_round, [(line, "train_loss") for line in series], "clients' training loss"
    )
    page.figure(
        "train_loss",
        draw,
        "Far below the loss above, it means that clients fit only their own rows.",
    )


def _against_key(page: Page, comparison: Comparison, varied: str) -> None:
    page.sections.append(Section(f"The effect of {varied}"))
    shown = {comparison.metric: (comparison.metric, "This is the score after the last round.")}
    shown |= {key: GEOMETRY[key] for key in ("client_drift", "update_cancellation_ratio")}
    for key, (label, reading) in shown.items():
        draw = partial(
            curves.by_value, comparison.rows, varied, key, label, log=key == "client_drift"
        )
        page.figure(f"{key}-by-{varied}", draw, reading)


def _geometry(page: Page, series: Sequence[Series]) -> None:
    page.sections.append(Section("Geometry"))
    for key, (label, reading) in GEOMETRY.items():
        lines = [(line, key) for line in series]
        if len(series) == 1 and key in BESIDE:
            label = label.split()[0] if "cosine" in key else label.removeprefix("cross ")
            lines = [
                (Series(name, curves.quantity_look(index), series[0].curves), other)
                for index, (other, name) in enumerate(BESIDE[key].items())
            ]
        drawn = page.figure(key, partial(curves.by_round, lines, label), reading)
        if not drawn and len(series) == 1 and series[0].curves:
            known = [row[key] for row in series[0].curves[0] if row.get(key) is not None]
            if known:
                page.sections[-1].facts[GEOMETRY[key][0]] = f"{known[0]:.4g}"


def _clients(page: Page, folder: RunFolder, whose: str) -> None:
    title = whose or folder.config().method.strategy
    geometry = folder.progress().get("geometry", {})
    page.sections.append(Section("The last round"))
    page.figure(
        "client-cosines",
        partial(heatmaps.cosines, geometry),
        "Purple pairs of clients moved the same way, and orange pairs opposite ways.",
        title,
    )
    page.figure(
        "overlap-by-layer",
        partial(heatmaps.layer_overlaps, geometry),
        "The darker a layer, the further its clients' B turned from the shared subspace.",
        title,
    )
    curve = folder.metrics()
    dropped = [[str(row["round"]), *drop] for row in curve for drop in row["dropped"].items()]
    page.sections.append(Section("Clients"))
    page.figure(
        "split",
        partial(heatmaps.split, folder.about["split"]),
        "Each line is a client; the more its dark cells differ from the others', the stronger "
        "the skew.",
        title,
    )
    page.figure(
        "participation",
        partial(heatmaps.participation, curve),
        "Each column shows whose updates went into that round.",
        title,
    )
    if dropped:
        page.sections.append(Section("Dropped updates", [["round", "client", "why"], *dropped]))


def _settings(page: Page, folder: RunFolder, whose: str) -> None:
    settings = {
        key: shorten(str(value), LONGEST_VALUE)
        for key, value in folder.config().as_dict().items()
        if value != ""
    }
    page.sections.append(Section(f"Config ({whose})" if whose else "Config", facts=settings))
    page.sections.append(Section("Versions", facts=folder.about["versions"]))
