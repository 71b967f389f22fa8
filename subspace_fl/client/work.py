"""A client's work on one request: evaluation, and local training. It keeps nothing in between."""

from dataclasses import dataclass, replace

import torch

from subspace_fl.common.seeds import derive_seed
from subspace_fl.data.federated import FederatedData
from subspace_fl.experiment import Recipe
from subspace_fl.model.adapter import Adapter, rank_of, with_rank
from subspace_fl.model.lora import LoraModel
from subspace_fl.privacy import sums
from subspace_fl.training import loop
from subspace_fl.transport.messages import Reply, Request


@dataclass(frozen=True)
class Client:
    recipe: Recipe
    data: FederatedData
    model: LoraModel
    simulated: bool = True  # it is then the partition that a request names; a node has only one

    def answer(self, request: Request) -> Reply:
        if request.summing is None:
            return self._in_the_clear(request)
        layout, start, summing = (
            request.layout(self.recipe.task.tallies),
            request.train,
            request.summing,
        )
        if start is None:
            reply = self._in_the_clear(request)
            return replace(reply, vector=layout.encode(reply.sums, {}))

        # All in a sum must be sent the same adapter, so a client of lower rank cuts it itself.
        rank, scaled = rank_of(start), summing.singular_values_in
        own_rank = self.data.client_ranks().get(request.client, self.recipe.lora.rank)
        cut = with_rank(start, own_rank, scaled)
        reply = self._in_the_clear(replace(request, train=cut))
        change = {name: reply.trained.get(name, tensor) - tensor for name, tensor in cut.items()}
        movement, bounded = _bounded(with_rank(change, rank, scaled), summing.longest_movement)
        weight = reply.metrics["num-examples"] if summing.by_rows else 1
        scale = self.recipe.lora.lora_alpha / rank
        values = sums.describe_update(start, movement, reply.metrics, weight, scale)
        return replace(
            reply, vector=layout.encode(values | reply.sums | {"bounded": bounded}, movement)
        )

    def _in_the_clear(self, request: Request) -> Reply:
        task, model, lora_alpha = self.recipe.task, self.model, self.recipe.lora.lora_alpha
        partition = request.client if self.simulated else 0
        totals = {}
        if request.evaluate is not None:
            model.load(request.evaluate, lora_alpha)
            totals = loop.evaluate(model, task, self.data.evaluation_rows(partition))
        if request.train is None:
            return Reply(sums=totals)

        model.load(request.train, lora_alpha)
        rows = self.data.training_rows(partition)
        seed = derive_seed(self.recipe.seed, "train", request.round, request.client)
        classes = rows.class_counts(len(task.labels)) if task.labels else None
        schedule = self.recipe.schedule
        trained, metrics = loop.train(model, task, rows, request.objective, schedule, seed, classes)
        counts = {"num-examples": len(rows), "server-round": request.round}
        return Reply(trained, metrics | counts, totals)


def _bounded(movement: Adapter, longest: float) -> tuple[Adapter, bool]:
    """The server cannot see that one client has diverged, so the client holds itself back."""
    if not 0 < longest < (length := sums.norm(movement)):
        return movement, False
    return {name: torch.mul(tensor, longest / length) for name, tensor in movement.items()}, True
