import csv
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import tiny
from matplotlib.colors import to_rgb
from parts import ROOT
from safetensors.torch import load_file

from subspace_fl.common.errors import UserError
from subspace_fl.compare import runner
from subspace_fl.compare.plan import load_plan
from subspace_fl.report import curves, write_report
from subspace_fl.report.comparison import YARDSTICKS, Comparison, read_curve, t_quantile
from subspace_fl.runs.folder import RunFolder
from subspace_fl.strategies import strategy_names
from subspace_fl.training import loop, scoring


@pytest.fixture
def compare(settings, tmp_path, monkeypatch):
    def carry_out(strategies, *keys, file=None, report=False, workers=1, name="out", **flags):
        shared = [f"{key}={value}" for key, value in settings(fraction_train=0.67).given.items()]
        plan = load_plan(file, strategies, assignments=[*shared, *keys], **{"seeds": "1,2"} | flags)
        monkeypatch.setattr(runner, "write_report", write_report if report else str)
        runner.run_comparison(plan, tmp_path / name, workers)
        return Comparison(tmp_path / name)

    return carry_out


def test_methods_meet_the_same_batches_and_yardsticks_as_many_examples(compare, monkeypatch):
    seen, batches = [], loop.batches
    monkeypatch.setattr(
        loop,
        "batches",
        lambda count, plan, seed: seen.append((count, seed)) or batches(count, plan, seed),
    )
    found = compare("subspace-reg,fedsvd,centralized,local-only", seeds="1")
    assert seen[:4] == seen[4:8]

    def examples(pattern):
        return sum(
            row["examples"]
            for path in found.folder.glob(pattern)
            for row in RunFolder(path).metrics()
        )

    def trained(name):
        _, *rounds = RunFolder(found.folder / name).metrics()
        return sum(row["examples"] for row in rounds) - rounds[-1]["last_fit"]["examples"]

    assert examples("local-only/seed-1/client-*") == examples("fedsvd/seed-1")
    assert 0 <= trained("centralized/seed-1") - trained("fedsvd/seed-1") < 2  # whole rounds
    assert examples("centralized/seed-1") == pytest.approx(examples("fedsvd/seed-1"), rel=0.03)
    assert all(len(row.finals) == 1 for row in found.rows)


@pytest.mark.parametrize("task", ["classification", "multiple-choice", "instruction"])
def test_head_only_trains_no_factor(compare, settings, task):
    keys = (f"{key}={value}" for key, value in settings(task).given.items())
    found = compare("head-only", *keys, seeds="1", sweep=["learning-rate=1e-3,1e-2"], report=True)
    (folder,) = map(RunFolder, found.folder.glob("head-only/*"))
    factors = [t for name, t in load_file(folder.weights_path).items() if "lora_B" in name]
    assert factors and not any(factor.any() for factor in factors)
    assert any(row["examples"] for row in folder.metrics()) == (task != "instruction")


def test_values_and_best_rounds_are_chosen_on_validation_rows(compare, tmp_path):
    # The reported rows have shuffled labels, so there the untrained head does best.
    wrong = [
        row | {"label": list(tiny.WORDS)[(i + 1) % 3]}
        for i, row in enumerate(tiny.rows("classification", 30, 1))
    ]
    train = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.rows("classification", 300, 0))
    keys = (
        f"data={train}",
        f"eval-data={tiny.write_jsonl(tmp_path / 'wrong.jsonl', wrong)}",
        "partitioner=iid",
    )
    found = compare(
        "fedavg",
        *keys,
        "learning-rate=0.005",
        "local-epochs=3",
        "num-server-rounds=4",
        sweep=["max-local-examples=1,200"],
    )
    (row,) = found.rows
    assert row.tuned == {"max-local-examples": 200}
    loser = read_curve(found.folder / "fedavg/seed-1+max-local-examples=1")
    assert loser[-1]["accuracy"] > row.finals["1"]["accuracy"]
    assert row.finals["1"]["best_accuracy"] < max(point["accuracy"] for point in row.curves["1"])
    assert not (found.folder / "fedavg/seed-2+max-local-examples=1").exists()


def test_a_failed_run_does_not_end_the_rest_and_finished_ones_are_not_repeated(
    compare, tmp_path, monkeypatch
):
    with pytest.raises(UserError, match="2 runs failed"):
        compare("fedavg,flexlora", "client-ranks=1,2")
    assert [len(row.finals) for row in Comparison(tmp_path / "out").rows] == [0, 2]
    monkeypatch.setattr(loop, "train", None)
    monkeypatch.setattr(scoring, "by_owner", None)
    assert len(compare("flexlora", "client-ranks=1,2").rows[0].finals) == 2


def test_other_settings_never_pass_as_finished_runs(compare, tmp_path, caplog):
    compare("fedavg", "batch-size=4", seeds="1")
    with pytest.raises(UserError, match="1 runs failed"):
        compare("fedavg", seeds="1")
    assert "batch-size was 4" in caplog.text and not Comparison(tmp_path / "out").rows[0].finals


def test_workers_give_the_same_results(compare):
    alone, shared = (compare("fedavg", name=f"out{count}", workers=count) for count in (1, 2))
    assert alone.rows[0].curves == shared.rows[0].curves != {}


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page.read_text())

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_tables_hold_the_paired_interval_and_names_stay_text(compare, tmp_path):
    name = "=<script>$x_{$|&"
    (file := tmp_path / "plan.toml").write_text(
        f'strategies = ["fedavg"]\n[variants.{json.dumps(name)}]\nmu = 5'
    )
    found = compare("", file=file, report=True, seeds="1,2,3", vary=["lora-alpha=16"])
    base, other = (np.array(list(row.values("accuracy").values())) for row in found.rows)
    with (found.folder / "results.csv").open() as table:
        line = list(csv.DictReader(table))[1]
    assert line["method"].startswith(f"'{name}")
    assert float(line["accuracy_sd"]) == pytest.approx(other.std(ddof=1))
    assert float(line["difference"]) == pytest.approx((other - base).mean())
    assert float(line["difference_half_interval"]) == pytest.approx(
        4.303 * (other - base).std(ddof=1) / 3**0.5
    )
    assert r"\$x\_\{\$\textbar{}\&" in (found.folder / "results.tex").read_text()
    assert r"\<script\>$x\_{$\|\&" in (found.folder / "results.md").read_text()
    assert "script" not in [tag for tag, _ in Tags(found.folder / "report.html").found]


def test_t_quantiles():
    assert [t_quantile(n) for n in (2, 6, 10, 30)] == pytest.approx(
        [4.303, 2.447, 2.228, 2.042], abs=0.003
    )


def test_an_unfinished_runs_report_opens_offline_with_any_labels(run, tmp_path):
    odd = dict(zip(tiny.WORDS, ("<script>alert(1)</script>", r"$\frac{$", "_日本"), strict=True))
    rows = [row | {"label": odd[row["label"]]} for row in tiny.rows("classification", 60, 0)]
    folder = run(
        data=tiny.write_jsonl(tmp_path / "odd.jsonl", rows), eval_data="", evaluation="federated"
    )
    folder.metrics_path.write_text(folder.metrics_path.read_text()[:-20])
    tags = Tags(page := write_report(folder.path)).found
    images = {attributes["alt"]: attributes["src"] for tag, attributes in tags if tag == "img"}
    assert "1 of 2 rounds" in page.read_text() and not {"script", "link"} & {tag for tag, _ in tags}
    assert len(images) == 7 and all(source.startswith("data:") for source in images.values())
    assert all((folder.path / "figures" / f"{name}.pdf").exists() for name in images)


def test_the_papers_file_describes_24_runs():
    plan = load_plan(ROOT / "configs/comparisons/paper.toml")
    assert len(plan.contenders) * len(plan.seeds) == 24 and plan.candidates == [{}]
    assert {
        (e.config.basics.model, e.config.schedule.learning_rate, e.config.method.init)
        for e in plan.contenders
    } == {
        ("FacebookAI/roberta-large", 1e-4, "peft"),
        ("HuggingFaceTB/SmolLM-360M", 2e-4, "peft"),
    }


@pytest.mark.parametrize(
    "file", sorted((ROOT / "configs/comparisons").glob("*.toml")), ids=lambda f: f.name
)
def test_shipped_comparisons_are_valid_and_open_with_their_command(file):
    assert file.read_text().startswith(f"# subspace-fl compare configs/comparisons/{file.name}")
    assert len(load_plan(file).contenders) > 1


def test_a_methods_option_is_tuned_beside_a_method_without_it(compare):
    adam, average = compare("fedadam,fedavg", sweep=["eta=1e-9,0.01"], report=True).rows
    assert adam.tuned.keys() == {"eta"} and average.tuned == {}
    assert len(adam.finals) == len(average.finals) == 2


def test_no_two_rows_of_a_report_share_a_colour():
    names = [*strategy_names(), *YARDSTICKS, "own:Method", "other:Method", "mu=5"]
    looks = curves.Looks(names)
    colours = {name: np.array(to_rgb(looks.of(name)["color"])) for name in names}
    for outsider in names[-3:]:
        gaps = [np.linalg.norm(colours[outsider] - colours[n]) for n in names if n != outsider]
        assert min(gaps) > 0.25
    assert len(set(map(tuple, colours.values()))) == len(names)


def test_a_report_opens_with_the_result_and_plots_no_single_round(run):
    folder = run(num_server_rounds=1, eval_every=0)
    page = write_report(folder.path).read_text()
    titles = re.findall("<h2>(.*?)</h2>", page)
    assert titles[:3] == ["Result", "Each site", "Weak classes"]
    assert titles.index("Privacy") < titles.index("Geometry")
    assert f"{folder.metrics()[-1]['accuracy']:.3f}" in page
    assert not (folder.path / "figures/accuracy.png").exists()
