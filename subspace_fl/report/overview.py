"""What a report opens with: the result, each site, the weak classes, and the privacy spent."""

from collections.abc import Mapping
from typing import Any

from subspace_fl.common import files
from subspace_fl.report import layout, sites
from subspace_fl.report.page import Section
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import NAMES, SCORES, Gain, headline, read_gain
from subspace_fl.runs.guarantee import guarantee

WEAKEST_SHOWN, SITES_SHOWN = 10, 100
LONGEST_ANSWER = 300
Row = Mapping[str, Any]  # of metrics


def last_scores(folder: RunFolder) -> Row:
    return next((row for row in reversed(folder.metrics()) if "loss" in row), {})


def result(folder: RunFolder) -> Section:
    if not (scored := last_scores(folder)):
        return Section("Result", note="No round has been scored.")
    keys = [key for key in (*SCORES, "cut_off") if key in scored]
    first = folder.metrics()[0]
    rounds = [first, scored] if first["round"] < scored["round"] and "loss" in first else [scored]
    lines = [[str(row["round"]), *(_figure(row, key) for key in keys)] for row in rounds]
    whose = "this site's own" if folder.is_a_nodes or read_gain(folder.path) else "everyone's"
    note = f"On {whose} held-out rows."
    if "loss_noise" in scored:
        note += " ± is the standard deviation of the privacy noise."
    return Section("Result", [["round", *map(_name, keys)], *lines], note)


def each_site(folder: RunFolder) -> Section:
    if gain := read_gain(folder.path):
        section = gains("This site", {"here": gain})
        if "alone" not in gain.own:
            section.note += " `subspace-fl personalize` adds what it would have alone."
        elif "alone" not in gain.everyone:
            section.note += " Only `--everyone FILE` can score its own models on others' rows."
        return section
    if not (by_client := last_scores(folder).get("by_client")):
        return Section("Each site")
    keys = [key for key in SCORES if any(key in own for own in by_client.values())]
    metric = headline(by_client.values())
    sign = -1 if metric == "loss" else 1
    worst_first = sorted(by_client.items(), key=lambda entry: sign * entry[1].get(metric, 0))
    lines = [
        [name, f"{own['rows']:.0f}", *(_figure(own, key) for key in keys)]
        for name, own in worst_first[:SITES_SHOWN]
    ]
    note = (
        "The shared model on each site's own held-out rows, the worst first. `subspace-fl compare "
        "--strategies subspace-reg,local-only,personal` shows what each would have alone."
    )
    return Section("Each site", [["site", "rows", *map(_name, keys)], *lines], note)


def gains(title: str, found: Mapping[str, Gain]) -> Section:
    lines = sites.cells(found)[: 1 + SITES_SHOWN]
    return Section(title, lines, " ".join([sites.caption(found), *sites.verdict(found)]))


def weak_classes(folder: RunFolder, whose: str = "") -> list[Section]:
    scored = last_scores(folder)
    if (by_class := scored.get("by_class")) is None:
        return []
    weakest = sorted(by_class.items(), key=lambda entry: entry[1]["f1"])[:WEAKEST_SHOWN]
    keys = ("recall", "precision", "f1")
    lines = [[name, str(own["rows"]), *(_figure(own, k) for k in keys)] for name, own in weakest]
    note = f"The lowest {len(lines)} of {len(by_class)} by F1; metrics.jsonl has them all."
    note = note if len(lines) < len(by_class) else ""
    if "loss_noise" in scored and "macro_f1" not in scored:
        note += " The privacy noise hides the classes that have few held-out rows."
    classes = [["class", "rows", "recall", "precision", "F1"], *lines] if lines else []
    pairs = [[c["label"], c["predicted"], str(c["rows"])] for c in scored.get("confusions", ())]
    confusions = [["class", "taken for", "rows"], *pairs] if pairs else []
    return [
        Section(f"Weak classes{whose}", classes, note),
        Section(f"Commonest confusions{whose}", confusions),
    ]


def answers(folder: RunFolder) -> Section:
    if not (path := folder.path / "generations.json").exists():
        return Section("Answers before and after")
    keys = ["prompt", "before", "after", "reference"]
    lines = [[row.get(key, "")[-LONGEST_ANSWER:] for key in keys] for row in files.read_json(path)]
    return Section("Answers before and after", layout.without_empty_columns([keys, *lines]))


def privacy(folder: RunFolder, whose: str = "") -> Section:
    config = folder.config()
    said = guarantee(config, simulated=bool(folder.about["split"]) and not folder.is_a_nodes)
    spent = [row["epsilon"] for row in folder.metrics() if "epsilon" in row]
    return Section(
        f"Privacy{whose}", note=" ".join([f"ε = {e:.2f} is spent." for e in spent[-1:]] + said)
    )


def _name(key: str) -> str:
    return NAMES.get(key, key.replace("_", " "))


def _figure(scores: Row, key: str) -> str:
    if scores.get(key) is None:
        return "–"
    noise = scores.get(f"{key}_noise")
    return f"{scores[key]:.3f}" + (f" ± {noise:.3f}" if noise else "")
