"""A comparison's table, and its files."""

from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from subspace_fl.common import files
from subspace_fl.common.errors import UserError, suggest
from subspace_fl.report import layout
from subspace_fl.report.comparison import Comparison, Result, describe
from subspace_fl.runs.gain import HEADLINES, NAMES, SCORES

# key: (heading, decimals, whether the spread over seeds is shown)
COLUMNS = {
    **{
        f"{prefix}{key}": (heading.format(NAMES.get(key, key)), 3, True)
        for key in HEADLINES
        for prefix, heading in (("", "{}"), ("own_", "on own rows"), ("best_", "best {}"))
    },
    "macro_f1": ("macro F1", 3, False),
    "spearman": ("Spearman", 3, False),
    "rmse": ("RMSE", 3, True),
    "reward_margin": ("margin", 3, False),
    "exact_match": ("exact match", 3, True),
    "rouge_l": ("ROUGE-L", 3, True),
    "loss": ("loss", 3, True),
    "own_loss": ("loss on own rows", 3, True),
    "best_loss": ("best loss", 3, True),
    "perplexity": ("perplexity", 2, True),
    "epsilon": ("ε", 2, False),
    "basis_overlap": ("overlap", 4, False),
    "update_cancellation_ratio": ("uncancelled", 2, False),
    "client_drift": ("drift", 2, False),
    "megabytes": ("MB", 0, False),
    "seconds": ("seconds", 0, False),
}
ON_REQUEST = ("best_loss", "perplexity", "client_drift")


def check_columns(columns: Sequence[str]) -> list[str]:
    for name in columns:
        if name not in COLUMNS:
            choices = f"Choose from {', '.join(COLUMNS)}."
            raise UserError(f"The table has no column {name!r}. {suggest(name, COLUMNS, choices)}")
    return list(columns)


def cells(comparison: Comparison) -> list[list[str]]:
    """The heading, and then a line for each row. Columns that are empty throughout are left out."""
    hidden = {*ON_REQUEST, *["own_loss"] * (comparison.metric != "loss")}
    shown = comparison.columns or [key for key in COLUMNS if key not in hidden]
    lines = [["method", ", ".join(comparison.candidates[0]), "seeds"]]
    lines[0] += [COLUMNS[key][0] for key in shown]
    lines[0].append(
        f"{NAMES.get(comparison.metric, comparison.metric)} vs {comparison.baseline} [95%]"
    )
    for row in comparison.rows:
        tuned = (str(row.tuned.get(key, "-")) for key in comparison.candidates[0])
        line = [row.label, ", ".join(tuned), str(len(row.finals))]
        for key in shown:
            _, decimals, with_spread = COLUMNS[key]
            mean, spread = _summary(row, key)
            line.append("" if mean is None else f"{mean:.{decimals}f}")
            if with_spread and spread is not None:
                line[-1] += f" ± {spread:.{decimals}f}"
        line.append("")
        if difference := comparison.difference(row):
            gap, half = difference
            interval = "" if half is None else f" [{gap - half:+.3f}, {gap + half:+.3f}]"
            line[-1] = f"{gap:+.3f}{interval}"
        lines.append(line)
    return layout.without_empty_columns(lines)


def write_files(comparison: Comparison) -> None:
    lines = cells(comparison)
    for name, text in {
        "results.md": layout.markdown(lines),
        "results.tex": layout.latex(lines),
        "results.csv": layout.spreadsheet(_every_figure(comparison)),
        "sites.csv": layout.spreadsheet(_every_site(comparison)),
    }.items():
        files.write_whole(comparison.folder / name, text)


def _summary(row: Result, key: str) -> tuple[float | None, float | None]:
    values = list(row.values(key).values())
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _every_figure(comparison: Comparison) -> Iterator[Sequence[object]]:
    measures = [f"{key}{part}" for key in COLUMNS for part in ("", "_sd")]
    yield ["method", "tuned", "seeds", *measures, "difference", "difference_half_interval"]
    for row in comparison.rows:
        numbers = [number for key in COLUMNS for number in _summary(row, key)]
        difference = comparison.difference(row) or (None, None)
        yield [row.label, describe(row.tuned), len(row.finals), *numbers, *difference]


def _every_site(comparison: Comparison) -> Iterator[Sequence[object]]:
    yield ["method", "seed", "site", "own_rows", *(f"own_{key}" for key in SCORES), *SCORES]
    for row in comparison.rows:
        for seed, by_site in row.sites.items():
            for site, (own, everyone) in by_site.items():
                scores = [view.get(key) for view in (own, everyone) for key in SCORES]
                yield [row.label, seed, site, own["rows"], *scores]
