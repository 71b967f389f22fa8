"""Reading a comparison's folder back, finished or not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from subspace_fl.common import files
from subspace_fl.runs.folder import RunFolder

YARDSTICKS = ("centralized", "local-only")
MANIFEST = "comparison.json"
Curve = list[dict[str, Any]]  # a run's metrics by round


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def run_folders(path: Path) -> list[RunFolder]:
    """One run or, for local-only, one for each client."""
    folders = map(RunFolder, sorted(path.glob("client-*")) or [path])
    return [folder for folder in folders if folder.started]


def read_curve(path: Path) -> Curve:
    """A run's metrics. For local-only, one point: the mean of the clients' final scores."""
    curves = [folder.metrics() for folder in run_folders(path)]
    if RunFolder(path).started or not curves:
        return curves[0] if curves else []
    finals = [curve[-1] for curve in curves if curve and "loss" in curve[-1]]
    scores = ("loss", "accuracy", "validation_loss", "validation_accuracy")
    mean = {key: fmean(row[key] for row in finals) for key in scores if finals and key in finals[0]}
    return [{"round": 0, **mean}]


def validation_rank(row: dict[str, Any]) -> tuple[float, float]:
    """Larger is better. Never looks at the rows that are reported."""
    return row.get("validation_accuracy", 0), -row["validation_loss"]


@dataclass(frozen=True)
class Result:
    name: str
    varied: dict[str, Any]
    tuned: dict[str, Any]
    folders: dict[str, Path]  # by seed
    curves: dict[str, Curve]
    finals: dict[str, dict[str, float]]  # the table's figures, for the seeds that have finished

    @property
    def label(self) -> str:
        return f"{self.name} {describe(self.varied)}".strip()

    def values(self, key: str) -> dict[str, float]:
        return {seed: final[key] for seed, final in self.finals.items() if key in final}


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = files.read_json(folder / MANIFEST)
        self.baseline: str = manifest["baseline"]
        self.candidates: list[dict[str, Any]] = manifest["candidates"]
        self.failures: dict[str, str] = manifest["failures"]
        self.rows = []
        for row in manifest["rows"]:
            # A refused run's folder holds the results of other settings.
            folders = {
                s: folder / run for s, run in row["runs"].items() if run not in self.failures
            }
            curves = {seed: curve for seed, path in folders.items() if (curve := read_curve(path))}
            finals = {s: _finals(folders[s], c) for s, c in curves.items() if _finished(folders[s])}
            self.rows.append(
                Result(row["name"], row["varied"], row["tuned"], folders, curves, finals)
            )
        self.metric = "accuracy" if any(row.values("accuracy") for row in self.rows) else "loss"

    def difference(self, row: Result) -> tuple[float, float | None] | None:
        """The mean difference from the baseline over shared seeds, and half its 95% interval."""
        base = next(r for r in self.rows if r.name == self.baseline and r.varied == row.varied)
        ours, theirs = row.values(self.metric), base.values(self.metric)
        gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        if row is base or not gaps:
            return None
        if len(gaps) == 1:
            return gaps[0], None
        return fmean(gaps), t_quantile(len(gaps) - 1) * stdev(gaps) / math.sqrt(len(gaps))


def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t: tabulated, and then within 0.003 by its series in 1/ν."""
    if freedom <= 5:
        return (12.706, 4.303, 3.182, 2.776, 2.571)[freedom - 1]
    return 1.960 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3


def _finished(path: Path) -> bool:
    folders = run_folders(path)
    if not RunFolder(path).started and len(folders) < folders[0].about["client-count"]:
        return False
    return all(folder.finished() for folder in folders)


def _finals(path: Path, curve: Curve) -> dict[str, float]:
    finals: dict[str, float] = {
        key: curve[-1][key] for key in ("loss", "accuracy", "epsilon") if key in curve[-1]
    }
    validated = [row for row in curve if "validation_loss" in row]
    if len(validated) > 1:
        best = max(validated, key=validation_rank)
        finals |= {f"best_{key}": best[key] for key in ("loss", "accuracy") if key in best}
    folders = run_folders(path)
    if len(folders[0].about["split"]["clients"]) > 1:  # else nothing is combined or sent
        for key in ("basis_overlap", "update_cancellation_ratio", "client_drift"):
            if known := [row[key] for row in curve if row.get(key) is not None]:
                finals[key] = fmean(known)
        finals["megabytes"] = sum(row["bytes_up"] + row["bytes_down"] for row in curve) / 1e6
    finals["seconds"] = sum(folder.progress()["seconds"] for folder in folders)
    return finals
