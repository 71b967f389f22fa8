"""A client's work on one request: evaluation, and local training. It keeps nothing in between."""

from dataclasses import dataclass

from subspace_fl.common.seeds import derive_seed
from subspace_fl.data.federated import FederatedData
from subspace_fl.experiment import Recipe
from subspace_fl.model.lora import LoraModel
from subspace_fl.training import loop
from subspace_fl.transport.messages import Reply, Request


@dataclass(frozen=True)
class Client:
    recipe: Recipe
    data: FederatedData
    model: LoraModel
    simulated: bool = True  # it is then the partition that a request names; a node has only one

    def answer(self, request: Request) -> Reply:
        task, model, lora_alpha = self.recipe.task, self.model, self.recipe.lora.lora_alpha
        partition = request.client if self.simulated else 0
        sums = {}
        if request.evaluate is not None:
            model.load(request.evaluate, lora_alpha)
            sums = loop.evaluate(model, task, self.data.evaluation_rows(partition))
        if request.train is None:
            return Reply(sums=sums)

        model.load(request.train, lora_alpha)
        rows = self.data.training_rows(partition)
        seed = derive_seed(self.recipe.seed, "train", request.round, request.client)
        classes = rows.class_counts(len(task.labels)) if task.labels else None
        schedule = self.recipe.schedule
        trained, metrics = loop.train(model, task, rows, request.objective, schedule, seed, classes)
        counts = {"num-examples": len(rows), "server-round": request.round}
        return Reply(trained, metrics | counts, sums)
