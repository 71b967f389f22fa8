"""What a node keeps of a finished run: a run's folder of its own, to use and to report on."""

import math

from subspace_fl.client.work import Client
from subspace_fl.common import files
from subspace_fl.runs import peft_folder, resuming
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import Gain, scores_in
from subspace_fl.transport.messages import Request


def keep(
    folder: RunFolder,
    client: Client,
    request: Request,
    sums: dict[str, float],
    rank: int,
    epsilon: float | None,
) -> dict[str, float]:
    """`sums` are exact, of the node's own held-out rows. Returns their scores."""
    assert request.evaluate is not None
    recipe, model = client.recipe.with_rank(rank), client.model
    # JSON has no NaN, and failing here would tell the server that some row had caused one.
    scores = recipe.task.metrics(sums) if sums["count"] and math.isfinite(sums["loss-sum"]) else {}
    folder.path.mkdir(parents=True, exist_ok=True)
    inputs = resuming.Inputs(client.data, model.fingerprint, {}, client.plan)
    resuming.begin(folder, recipe.config, inputs, request.round)
    peft_folder.write_description(folder.adapter_path, recipe, model)
    peft_folder.write_weights(folder.adapter_path, recipe.task, model, request.evaluate)
    peft_folder.write_reference(folder, request.reference)
    spent = {} if epsilon is None else {"epsilon": epsilon}
    files.append_line(
        folder.metrics_path, {"round": request.round, **scores, **spent, "dropped": {}}
    )
    Gain(int(sums["rows"]), {"federated": scores_in(scores)}).write(folder.path)
    return scores_in(scores)
