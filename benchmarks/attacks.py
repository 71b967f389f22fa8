"""Two attacks on single rows, with privacy off and on.

python benchmarks/attacks.py DIR [rare-class] [canaries]    # DIR holds banking77/ and dolly/
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from subspace_fl import experiment
from subspace_fl.client.private import PrivateWork
from subspace_fl.config.run_config import parse
from subspace_fl.experiment.privacy import make_plan
from subspace_fl.model.lora import LoraModel
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.serving import TrainedRun
from subspace_fl.server_app import run_in_process
from subspace_fl.strategies import SubspaceReg
from subspace_fl.tasks.base.features import output_features
from subspace_fl.tasks.instruction.messages import Conversation
from subspace_fl.training import loop

TRIES, CANDIDATES, SITE_ROWS, SITE_CLASSES = 16, 1000, 64, 8
CANARIES, ORDINARY_ROWS = 50, 100


class Site:
    """The server's view of one site, which it can get by subtracting two sums."""

    def __init__(self, file, epsilon):
        self.recipe, self.data = experiment.prepare(parse({"data": str(file), "epsilon": epsilon}))
        recipe, self.model = self.recipe, LoraModel(self.recipe.model)
        self.plan = make_plan(recipe.config) if recipe.config.privacy.is_on else None
        self.method, fresh = SubspaceReg(), self.model.new_adapter(8, seed=0)
        self.model.load(fresh, 16)
        head = recipe.task.first_head(self.model, recipe.schedule, private=bool(self.plan))
        self.start = self.method.initialize(fresh | head)

    def update(self, rows, seed):
        """How the site's rows move the output layer."""
        recipe, model, name = self.recipe, self.model, self.model.output_name
        objective = self.method.objective(1, 1)
        model.load(self.start, 16)
        if not self.plan:
            counts = rows.class_counts(len(recipe.task.labels))
            after = loop.train(model, recipe.task, rows, objective, recipe.schedule, seed, counts)
            return after[0][name] - self.start[name]
        # The server asks for the first round over and over, until the run's whole ε is spent.
        work = PrivateWork(recipe, model, self.plan, np.random.default_rng(seed).bytes)
        shapes = {n: self.start[n].shape for n in recipe.private_tensors(model, objective)}
        return -sum(work.gradient(rows, shapes)[name] for _ in range(self.plan.trainings)).float()


def rare_class(folder):
    """A site has one row of some class. Which of the candidates is it?"""
    file = folder / "banking77/train.csv"
    private = Site(file, 4)
    sites = {"no privacy": Site(file, "none"), "ε = 4": private}
    sites["ε = 4's clipping, without its noise"] = control = Site(file, 4)
    control.plan = private.plan.model_copy(update={"noise": 0, "sample_rate": 1, "trainings": 1})
    for label, site in sites.items():
        random, rows, ranks = np.random.default_rng(0), site.data.rows, []
        pool = random.permutation(len(rows))[:CANDIDATES]
        site.model.load(site.start, 16)
        features = output_features(site.model, list(rows[pool]))
        features = normalize(features - features.mean(0), dim=1)
        for secret in range(TRIES):
            rare = rows.targets[pool[secret]]
            usual = random.permutation(np.setdiff1d(rows.targets, rare))[:SITE_CLASSES]
            others = random.permutation(np.flatnonzero(np.isin(rows.targets, usual)))[:SITE_ROWS]
            likeness = features @ site.update(rows[np.append(others, pool[secret])], secret)[rare]
            ranks.append(int((likeness > likeness[secret]).sum()) + 1)
        found, middle = ranks.count(1), np.median(ranks)
        print(
            f"{label}: picked out in {found} of {TRIES} tries; median rank {middle:g}", flush=True
        )


def canaries(folder):
    """Half of some secrets are trained on, once each. Does the model's loss tell which?"""
    random = np.random.default_rng(0)
    lines = map(json.loads, (folder / "dolly/train.jsonl").read_text().splitlines())
    pairs = [(row["instruction"], row["response"]) for row in lines if not row["context"]]
    ordinary = [pair for pair in pairs if len("".join(pair)) < 120][: ORDINARY_ROWS + 20]
    lockers = random.permutation(np.arange(100, 1000))[: 2 * CANARIES]
    secrets = [
        (f"What is the code of locker {n}?", str(random.integers(10**7, 10**8))) for n in lockers
    ]
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num-clients": 3, "eval-every": 0}
        sides = {"data": ordinary[20:] + secrets[:CANARIES], "eval-data": ordinary[:20]}
        for key, rows in sides.items():
            keys[key] = f"{scratch}/{key}.csv"
            with Path(keys[key]).open("w") as file:
                csv.writer(file).writerows([("instruction", "response"), *rows])
        runs = {"untrained": {"num-server-rounds": 0}, "no privacy": {}, "ε = 4": {"epsilon": 4}}
        for label, own in runs.items():
            config = parse(keys | own | {"output-dir": f"{scratch}/{label}"})
            stored = RunFolder(run_in_process(config, report=False))
            losses = secret_losses(TrainedRun(stored, stored.config()), secrets)
            seen, unseen = losses.split(CANARIES)
            area = (seen[:, None] < unseen).float().mean()
            print(
                f"{label}: a trained secret has the lower loss in {area:.0%} of pairs; "
                f"{seen.mean():.2f} against {unseen.mean():.2f} nats",
                flush=True,
            )


def secret_losses(run, secrets):
    roles = ("user", "assistant")
    chats = [[{"role": r, "content": c} for r, c in zip(roles, s, strict=True)] for s in secrets]
    losses = torch.zeros(len(secrets))
    for numbers, _, scores in run.task.score_rows(
        run.model, run.task.encode([*map(Conversation, chats)])
    ):
        losses[numbers] = scores.losses.cpu()
    return losses


if __name__ == "__main__":
    attacks = {"rare-class": rare_class, "canaries": canaries}
    for name in sys.argv[2:] or attacks:
        attacks[name](Path(sys.argv[1]))
