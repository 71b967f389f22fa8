"""Lines of cells as text, Markdown, LaTeX and CSV. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

Lines = Sequence[Sequence[str]]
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


def aligned(lines: Lines) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def markdown(lines: Lines) -> str:
    special = re.compile(r"[\\|*_`<>&~]|\](?=\()")
    escaped = [[special.sub(r"\\\g<0>", " ".join(cell.split())) for cell in line] for line in lines]
    escaped.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def latex(lines: Lines) -> str:
    heading, *body = (
        " & ".join("".join(LATEX.get(char, char) for char in cell) for cell in line) + r" \\"
        for line in lines
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}} % needs \usepackage{{booktabs}}"
    return "\n".join(
        [start, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )


def spreadsheet(lines: Iterable[Sequence[object]]) -> str:
    def as_cell(value: object) -> object:  # a spreadsheet would run these as formulas
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerows(map(as_cell, line) for line in lines)
    return file.getvalue()


def without_empty_columns(lines: Lines) -> list[list[str]]:
    filled = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*filled, strict=True)]
