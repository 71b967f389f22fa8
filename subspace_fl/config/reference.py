"""The two places where the keys stand again, written from `keys.py` by `make reference`."""

import inspect
import json
import re
from dataclasses import fields
from pathlib import Path

import tomli_w

from subspace_fl.config.run_config import DEFAULTS, SECTIONS, key_name


def updated(root: Path) -> dict[Path, str]:
    page, project = root / "docs/configuration.md", root / "pyproject.toml"
    opening = page.read_text("utf-8").partition("\n## ")[0]
    table = r"(?<=\[tool\.flwr\.app\.config\]\n)(.+\n)+"
    return {
        page: opening + "".join(map(_describe, SECTIONS.values())),
        project: re.sub(table, lambda _: tomli_w.dumps(DEFAULTS), project.read_text("utf-8")),
    }


def _describe(section: type) -> str:
    lines = [f"\n## {inspect.getdoc(section)}\n", "| key | default | meaning |", "| --- " * 3 + "|"]
    for key in fields(section):
        name = key_name(key.name)
        lines.append(f"| `{name}` | `{json.dumps(DEFAULTS[name])}` | {key.metadata['help']} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for path, text in updated(Path.cwd()).items():
        path.write_text(text, "utf-8")
