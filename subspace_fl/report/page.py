"""Putting sections of figures and tables into one HTML file."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from subspace_fl.common import files

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#555555",
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "text.parse_math": False,  # a label such as "$5 to $10" is text
    "pdf.fonttype": 42,
}
TEMPLATE = Path(__file__).with_name("page.html.md")
DOTS_PER_INCH = 170
WIDE_FROM_INCHES = 8


@dataclass
class Section:
    title: str
    table: Sequence[Sequence[str]] = ()
    note: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    figures: list[tuple[str, str, str, bool]] = field(default_factory=list)


@dataclass
class Page:
    folder: Path
    title: str
    summary: str
    sections: list[Section] = field(default_factory=list)

    def figure(
        self, name: str, draw: Callable[[], Figure | None], caption: str, title: str = ""
    ) -> bool:
        """Add a figure to the last section and save it as a file, if there is one to draw."""
        with _drawing():
            if (figure := draw()) is None:
                return False
            if title:
                figure.suptitle(title, fontsize="medium")
            (folder := self.folder / "figures").mkdir(exist_ok=True)
            figure.savefig(png := io.BytesIO(), format="png", dpi=DOTS_PER_INCH)
            figure.set_layout_engine("none")  # it is laid out now
            figure.savefig(folder / f"{name}.pdf", dpi=300)
        (folder / f"{name}.png").write_bytes(png.getvalue())
        wide = figure.get_figwidth() >= WIDE_FROM_INCHES
        self.sections[-1].figures.append(
            (name, base64.b64encode(png.getvalue()).decode(), caption, wide)
        )
        return True

    def write(self) -> Path:
        html = (
            jinja2.Environment(autoescape=True)
            .from_string(TEMPLATE.read_text("utf-8"))
            .render(page=self)
        )
        files.write_whole(self.folder / "report.html", html)
        return self.folder / "report.html"


@contextmanager
def _drawing() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page lists such names as text
        yield
