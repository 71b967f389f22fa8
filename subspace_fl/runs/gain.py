"""What one site gained: each model's scores on its own rows, and on everyone's."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from subspace_fl.common import files

FILE = "gain.json"
MODELS = ("alone", "federated", "personal")
# Each task has at most one of these, by which its runs are ranked; if none, by their loss.
HEADLINES = ("accuracy", "f1", "pearson", "reward_accuracy")
# Those of the metrics that say how good a model is, the most telling first.
SCORES = (
    *(*HEADLINES, "macro_f1", "spearman", "rmse", "reward_margin"),
    *("exact_match", "rouge_l", "loss", "perplexity"),
)
NAMES = {"f1": "F1", "macro_f1": "macro F1", "rouge_l": "ROUGE-L", "rmse": "RMSE"}
NAMES |= {"pearson": "Pearson", "spearman": "Spearman", "reward_accuracy": "reward accuracy"}
ByModel = dict[str, dict[str, float]]


@dataclass
class Gain:
    rows: int = 0  # of its own that are scored
    own: ByModel = field(default_factory=dict)
    everyone: ByModel = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        files.write_json(folder / FILE, asdict(self))


def read_gain(folder: Path) -> Gain | None:
    if not (path := folder / FILE).exists():
        return None
    with files.reading(path):
        return Gain(**files.read_json(path))


def scores_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: metrics[name] for name in SCORES if name in metrics}


def headline(scored: Iterable[Mapping[str, Any]]) -> str:
    known = {name for scores in scored for name in scores}
    return next((name for name in HEADLINES if name in known), "loss")
