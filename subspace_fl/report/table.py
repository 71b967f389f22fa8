"""A comparison's table, as text, Markdown, LaTeX and CSV."""

import csv
import io
import re
from statistics import fmean, stdev

from subspace_fl.common import files
from subspace_fl.report.comparison import Comparison, Result, describe

# key: (heading, decimals, whether the spread over seeds is shown)
COLUMNS = {
    "accuracy": ("accuracy", 3, True),
    "best_accuracy": ("best accuracy", 3, True),
    "loss": ("loss", 3, True),
    "epsilon": ("ε", 2, False),
    "basis_overlap": ("overlap", 4, False),
    "update_cancellation_ratio": ("uncancelled", 2, False),
    "megabytes": ("MB", 0, False),
    "seconds": ("seconds", 0, False),
}
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
} | {char: f"\\{char}" for char in "&%$#_{}"}


def cells(comparison: Comparison) -> list[list[str]]:
    """The heading, and then a line for each row. Columns that are empty throughout are left out."""
    lines = [["method", ", ".join(comparison.candidates[0]), "seeds"]]
    lines[0] += [heading for heading, _, _ in COLUMNS.values()]
    lines[0].append(f"{comparison.metric} vs {comparison.baseline} [95%]")
    for row in comparison.rows:
        tuned = (str(row.tuned.get(key, "-")) for key in comparison.candidates[0])
        line = [row.label, ", ".join(tuned), str(len(row.finals))]
        for key, (_, decimals, with_spread) in COLUMNS.items():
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
    filled = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*filled, strict=True)]


def as_text(comparison: Comparison) -> str:
    lines = cells(comparison)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def write_files(comparison: Comparison) -> None:
    lines = cells(comparison)
    for suffix, text in {
        "md": _markdown(lines),
        "tex": _latex(lines),
        "csv": _csv(comparison),
    }.items():
        files.write_whole(comparison.folder / f"results.{suffix}", text)


def _summary(row: Result, key: str) -> tuple[float | None, float | None]:
    values = list(row.values(key).values())
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _markdown(lines: list[list[str]]) -> str:
    special = re.compile(r"[\\|*_`<>&~]|\](?=\()")
    escaped = [[special.sub(r"\\\g<0>", " ".join(cell.split())) for cell in line] for line in lines]
    escaped.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def _latex(lines: list[list[str]]) -> str:
    heading, *body = (
        " & ".join("".join(LATEX.get(char, char) for char in cell) for cell in line) + r" \\"
        for line in lines
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}} % needs \usepackage{{booktabs}}"
    return "\n".join(
        [start, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )


def _csv(comparison: Comparison) -> str:
    def as_cell(text: str) -> str:  # a spreadsheet would run these as formulas
        return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text

    keys = [*COLUMNS, "best_loss", "client_drift"]
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    measures = [f"{key}{part}" for key in keys for part in ("", "_sd")]
    writer.writerow(
        ["method", "tuned", "seeds", *measures, "difference", "difference_half_interval"]
    )
    for row in comparison.rows:
        numbers = [number for key in keys for number in _summary(row, key)]
        names = as_cell(row.label), as_cell(describe(row.tuned))
        writer.writerow(
            [*names, len(row.finals), *numbers, *(comparison.difference(row) or (None, None))]
        )
    return file.getvalue()
