"""A client's work on one request: evaluation, and local training. It keeps nothing in between."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import torch

from subspace_fl.client import head_gradient
from subspace_fl.client.private import PrivateWork
from subspace_fl.common.errors import Refusal
from subspace_fl.common.seeds import derive_seed, stream
from subspace_fl.data.federated import FederatedData
from subspace_fl.data.store import Rows
from subspace_fl.experiment import Recipe, reference
from subspace_fl.model.adapter import Adapter, parts, rank_of, with_rank
from subspace_fl.model.lora import LoraModel
from subspace_fl.privacy import noise, sums
from subspace_fl.privacy.accounting import Plan
from subspace_fl.training import loop, scoring
from subspace_fl.transport.messages import SCORE_SUMS, Reply, Request


@dataclass(frozen=True)
class Client:
    recipe: Recipe
    data: FederatedData
    model: LoraModel
    simulated: bool = True  # it is then the partition that a request names; a node has only one
    plan: Plan | None = None  # of a private run

    def answer(self, request: Request) -> Reply:
        if request.fit is not None:
            return self._for_the_fit(request)
        if (summing := request.summing) is None:
            return self._in_the_clear(request)
        tallies, start = self.recipe.task.tally_names, request.train
        scores = self._scores(request)
        if start is None:
            return Reply(sums=scores, vector=request.layout(tallies).encode(scores, {}))

        # All in a sum must be sent the same adapter, so a client of lower rank cuts it itself.
        rank, scaled = rank_of(start), summing.singular_values_in
        own_rank = self.data.client_ranks().get(request.client, self.recipe.lora.rank)
        cut = with_rank(start, own_rank, scaled)
        if self.plan and self.plan.steps == 1:
            names = self.recipe.private_tensors(self.model, request.objective)
            layout = request.layout(tallies, names)
            self.model.load(cut, self.recipe.lora.lora_alpha)
            rows = self._rows(request, self.data.training_rows)
            gradient = self._privately(request, "train").gradient(rows, layout.shapes)
            return Reply(sums=scores, vector=layout.encode(scores | {"weight": 1}, gradient))

        trained, metrics = self._train(request, cut)
        change = {name: trained.get(name, tensor) - tensor for name, tensor in cut.items()}
        movement, bounded = _bounded(with_rank(change, rank, scaled), summing.longest_movements)
        weight = metrics["num-examples"] if summing.by_rows else 1
        scale = self.recipe.lora.lora_alpha / rank
        values = sums.describe_update(start, movement, metrics, weight, scale)
        vector = request.layout(tallies).encode(values | scores | {"bounded": bounded}, movement)
        return Reply(trained, metrics, scores, vector=vector)

    def exact_scores(self, request: Request) -> dict[str, float]:
        """In a private run, these must stay with the client."""
        assert request.evaluate is not None
        self.model.load(request.evaluate, self.recipe.lora.lora_alpha)
        rows = self._rows(request, self.data.evaluation_rows)
        return scoring.evaluate(self.model, self.recipe.task, rows, last=request.last)

    def _for_the_fit(self, request: Request) -> Reply:
        if self.plan or self.recipe.schedule.classifier != "fitted" or not request.summing:
            raise Refusal("the run fits no head")
        rows = self._rows(request, self.data.training_rows)
        values, means = head_gradient.at(request, self.recipe, self.model, rows)
        return Reply(vector=request.fit_layout(self.model.output_name).encode(values, means))

    def _in_the_clear(self, request: Request) -> Reply:
        scores = self._scores(request)
        if request.train is None:
            return Reply(sums=scores)
        return Reply(*self._train(request, request.train), scores)

    def _scores(self, request: Request) -> dict[str, float]:
        if request.evaluate is None:
            return {}
        if not self.plan:
            sendable = {*SCORE_SUMS, *self.recipe.task.tally_names}
            return {
                name: sum for name, sum in self.exact_scores(request).items() if name in sendable
            }
        self.model.load(request.evaluate, self.recipe.lora.lora_alpha)
        rows = self._rows(request, self.data.evaluation_rows)
        return self._privately(request, "score").scores(rows, last=request.last)

    def _train(self, request: Request, start: Adapter) -> tuple[Adapter, dict[str, float]]:
        task, model, objective = self.recipe.task, self.model, request.objective
        model.load(start, self.recipe.lora.lora_alpha)
        rows = self._rows(request, self.data.training_rows)
        if self.plan:
            self._privately(request, "train").train(rows, objective)
            # Steps against noise take a client with more rows further, so all weigh the same.
            counts = {"num-examples": 1.0, "server-round": request.round}
            return model.read(objective.trained_factors), counts
        seed = derive_seed(self.recipe.seed, "train", request.round, request.client)
        examples, classes = rows.examples(task), rows.class_counts(len(task.labels))
        schedule = self.recipe.schedule
        trained, metrics = loop.train(model, task, examples, objective, schedule, seed, classes)
        return trained, metrics | {"num-examples": len(examples), "server-round": request.round}

    def _rows(self, request: Request, of: Callable[[int], Rows]) -> Rows:
        rows = of(self._partition(request))
        return reference.attach(self.recipe, self.model, rows, request.reference)

    def _privately(self, request: Request, purpose: str) -> PrivateWork:
        assert self.plan is not None
        source: noise.Source = secrets.token_bytes
        if self.simulated:
            # A round's scores are asked for with the next round's number, or alone with its own.
            name = purpose, request.round, request.client, request.train is None
            source = stream(self.recipe.seed, "noise", *name).bytes
        share = noise.share(request.summing.fewest if request.summing else 0)
        return PrivateWork(self.recipe, self.model, self.plan, source, share)

    def _partition(self, request: Request) -> int:
        return request.client if self.simulated else 0


def _bounded(movement: Adapter, limits: tuple[float, float]) -> tuple[Adapter, bool]:
    """The server cannot see that one client has diverged, so the client holds itself back."""
    cut: Adapter = {}
    for part, longest in zip(parts(movement), limits, strict=True):
        if 0 < longest < (length := sums.norm(part)):
            cut |= {name: torch.mul(tensor, longest / length) for name, tensor in part.items()}
    return movement | cut, bool(cut)
