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

from subspace_fl.runs import files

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
TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ page.title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; }
body { max-width: 1120px; margin: 2.5rem auto; padding: 0 1.2rem; }
h1 { font-size: 1.7rem; margin-bottom: .2rem; } h1 + p, figcaption, .note { color: #555; }
h2 { font-size: 1.15rem; margin-top: 2.4rem; border-bottom: 1px solid #ddd; }
.figures { display: grid; gap: 1.2rem 2rem; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); }
figure { margin: 0; } figure.wide { grid-column: 1 / -1; } img { width: 100%; }
figcaption, .note { font-size: .88rem; } .scroll { overflow-x: auto; margin: .8rem 0; }
table { border-collapse: collapse; font-size: .82rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .9rem .25rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eee; }
th { border-bottom: 1px solid #555; } td { white-space: pre-wrap; } td.short { white-space: nowrap; }
dl { columns: 3 280px; font-size: .86rem; } dl div { break-inside: avoid; overflow-wrap: anywhere; }
dt, dd { display: inline; margin: 0; } dt { color: #555; margin-right: .5em; }
</style>
<h1>{{ page.title }}</h1>
<p>{{ page.summary }}</p>
{% for section in page.sections if section.figures or section.table or section.facts %}
<h2>{{ section.title }}</h2>
{% if section.table %}<div class="scroll"><table>
<tr>{% for cell in section.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for line in section.table[1:] %}<tr>
{%- for cell in line %}<td{{ ' class=short' if cell | length < 40 }}>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% if section.note %}<p class="note">{{ section.note }}</p>{% endif %}
<div class="figures">{% for name, image, caption, wide in section.figures %}
<figure{{ ' class=wide' if wide }}><img alt="{{ name }}" src="data:image/png;base64,{{ image }}">
<figcaption>{{ caption }}</figcaption></figure>{% endfor %}</div>
<dl>{% for key, value in section.facts.items() %}<div><dt>{{ key }}</dt><dd>{{ value }}</dd></div>{% endfor %}</dl>
{% endfor %}
</html>
"""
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

    def figure(self, name: str, draw: Callable[[], Figure | None], caption: str) -> None:
        """Add a figure to the last section, if there is anything to draw, and save it for papers."""
        with _drawing():
            if (figure := draw()) is None:
                return
            (folder := self.folder / "figures").mkdir(exist_ok=True)
            figure.savefig(png := io.BytesIO(), format="png", dpi=DOTS_PER_INCH)
            figure.set_layout_engine("none")  # it is laid out now
            figure.savefig(folder / f"{name}.pdf", dpi=300)
        (folder / f"{name}.png").write_bytes(png.getvalue())
        wide = figure.get_figwidth() >= WIDE_FROM_INCHES
        self.sections[-1].figures.append(
            (name, base64.b64encode(png.getvalue()).decode(), caption, wide)
        )

    def write(self) -> Path:
        html = jinja2.Environment(autoescape=True).from_string(TEMPLATE).render(page=self)
        files.write_whole(self.folder / "report.html", html)
        return self.folder / "report.html"


@contextmanager
def _drawing() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page lists such names as text
        yield
