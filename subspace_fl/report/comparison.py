"""Reading a comparison's folder back, finished or not."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from subspace_fl.common import files
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import HEADLINES, SCORES, Gain, headline, scores_in

YARDSTICKS = ("centralized", "head-only", "local-only", "personal")
RANKED = (*HEADLINES, "loss")
VALIDATED = [f"validation_{key}" for key in RANKED]
MANIFEST = "comparison.json"
Curve = list[dict[str, Any]]  # a run's metrics by round
Views = tuple[dict[str, float], dict[str, float]]  # scores on own rows, and on everyone's


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def featured(methods: Sequence[str]) -> str:
    """The method that stands for the federation, and that `personal` adapts."""
    return "subspace-reg" if "subspace-reg" in methods else next(iter(methods), "")


def run_folders(path: Path) -> list[RunFolder]:
    """One run or, for local-only and personal, one for each client."""
    folders = map(RunFolder, sorted(path.glob("client-*")) or [path])
    return [folder for folder in folders if folder.started]


def read_curve(path: Path) -> Curve:
    """A run's metrics. Of one run for each client, one point: the mean of their final scores."""
    curves = [folder.metrics() for folder in run_folders(path)]
    if RunFolder(path).started or not curves:
        return curves[0] if curves else []
    finals = [curve[-1] for curve in curves if curve and "loss" in curve[-1]]
    keys = (*SCORES, *VALIDATED)
    return [{"round": 0, **_means(finals, keys)}]


def read_sites(path: Path) -> dict[str, Views]:
    """Of a finished result. A site without held-out rows of its own is left out."""
    found = {}
    for folder in run_folders(path):
        last = folder.metrics()[-1]
        for site, own in last.get("by_client", {}).items():
            if folder.path == path.absolute() or site in folder.about["split"]["clients"]:
                found[site] = own, scores_in(last)
    return dict(sorted(found.items(), key=lambda entry: (len(entry[0]), entry[0])))


def validation_rank(row: dict[str, Any]) -> tuple[float, float]:
    """Larger is better. Never looks at the rows that are reported."""
    return sum(row.get(f"validation_{key}", 0) for key in HEADLINES), -row["validation_loss"]


@dataclass(frozen=True)
class Result:
    name: str
    yardstick: str
    varied: dict[str, Any]
    tuned: dict[str, Any]
    folders: dict[str, Path]  # by seed
    curves: dict[str, Curve]
    finals: dict[str, dict[str, float]]  # the table's figures, for the seeds that have finished
    sites: dict[str, dict[str, Views]]  # by seed and site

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
        self.columns: list[str] = manifest.get("columns", [])
        self.rows = []
        for row in manifest["rows"]:
            # A refused run's folder holds the results of other settings.
            folders = {
                s: folder / run for s, run in row["runs"].items() if run not in self.failures
            }
            curves = {seed: curve for seed, path in folders.items() if (curve := read_curve(path))}
            sites = {seed: read_sites(folders[seed]) for seed in curves if _finished(folders[seed])}
            finals = {seed: _finals(folders[seed], curves[seed], sites[seed]) for seed in sites}
            name = row["name"]
            yardstick = row.get("yardstick", name if name in YARDSTICKS else "")
            self.rows.append(
                Result(name, yardstick, row["varied"], row["tuned"], folders, curves, finals, sites)
            )
        self.featured = featured([row.name for row in self.rows if not row.yardstick])
        self.metric = headline(final for row in self.rows for final in row.finals.values())

    def gains(self) -> dict[str, dict[str, Gain]]:
        """For each combination of varied values: what each site gained, with each seed."""
        models = {"local-only": "alone", self.featured: "federated", "personal": "personal"}
        found: dict[str, dict[str, Gain]] = defaultdict(dict)
        for row in (row for row in self.rows if row.name in models):
            for seed, sites in row.sites.items():
                for site, (own, everyone) in sites.items():
                    name = f"{site}, seed {seed}" if len(row.folders) > 1 else site
                    gain = found[describe(row.varied)].setdefault(name, Gain(int(own["rows"])))
                    gain.own[models[row.name]] = own
                    gain.everyone[models[row.name]] = everyone
        return found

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


def _means(rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, float]:
    """Of each key, over the rows that have a value for it."""
    known = {key: [row[key] for row in rows if row.get(key) is not None] for key in keys}
    return {key: fmean(values) for key, values in known.items() if values}


def _finals(path: Path, curve: Curve, sites: Mapping[str, Views]) -> dict[str, float]:
    finals = _means(curve[-1:], (*SCORES, "epsilon"))
    on_own_rows = _means([own for own, _ in sites.values()], RANKED)
    finals |= {f"own_{key}": mean for key, mean in on_own_rows.items()}
    validated = [row for row in curve if "validation_loss" in row]
    if len(validated) > 1:
        best = max(validated, key=validation_rank)
        finals |= {f"best_{key}": best[key] for key in RANKED if key in best}
    folders = run_folders(path)
    if len(folders[0].about["split"]["clients"]) > 1:  # else nothing is combined or sent
        finals |= _means(curve, ("basis_overlap", "update_cancellation_ratio", "client_drift"))
        finals["megabytes"] = sum(row["bytes_up"] + row["bytes_down"] for row in curve) / 1e6
    finals["seconds"] = sum(folder.progress()["seconds"] for folder in folders)
    return finals
