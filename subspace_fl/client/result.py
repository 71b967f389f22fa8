"""What a node keeps of a finished run: a run's folder of its own, for `predict` and `export`."""

import math
from pathlib import Path

from subspace_fl.client.work import Client
from subspace_fl.common import files
from subspace_fl.config.run_config import Config
from subspace_fl.runs import peft_folder, resuming
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport.messages import Request


def keep(
    path: Path, client: Client, run: Config, request: Request, sums: dict[str, float], format: int
) -> dict[str, float]:
    """Returns the adapter's scores on the node's own held-out rows."""
    assert request.evaluate is not None
    recipe, model, folder = (
        client.recipe.with_rank(run.lora.rank),
        client.model,
        RunFolder(path, format),
    )
    scores = recipe.task.metrics(sums) if sums["count"] else {}
    # JSON has no NaN, and failing here would tell the server that some row had caused one.
    scores = {name: value for name, value in scores.items() if math.isfinite(value)}
    path.mkdir(parents=True, exist_ok=True)
    resuming.begin(
        folder,
        recipe.config,
        resuming.Inputs(client.data, model.fingerprint, {}, client.plan),
        request.round,
    )
    peft_folder.write_description(folder.adapter_path, recipe, model)
    peft_folder.write_weights(folder.adapter_path, model, request.evaluate)
    files.append_line(folder.metrics_path, {"round": request.round, **scores, "dropped": {}})
    return scores
