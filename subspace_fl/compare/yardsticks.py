"""The yardsticks, as ordinary runs. Two train from the start, on as many examples as a method."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from subspace_fl.common.errors import UserError
from subspace_fl.config.formats import History
from subspace_fl.config.run_config import Config
from subspace_fl.experiment import Recipe, can_fit_head, prepare
from subspace_fl.model.loading import has_head
from subspace_fl.personal import personal_config
from subspace_fl.runs.folder import RunFolder
from subspace_fl.server.steps import sample


def runs_for(yardstick: str, config: Config, history: History) -> dict[str, Config]:
    """The runs that make up a result, by the name of their folder within its folder."""
    if not yardstick:
        return {"": config}
    recipe, data = prepare(config, history)
    rules = recipe.rules
    rounds = range(1, rules.num_server_rounds + 1)
    asked = (sample(data.client_names, rules, config.basics.seed, number) for number in rounds)
    turns = Counter(client for chosen in asked for client in chosen)
    alone = config.replace(min_replies=0, client_ranks="", evaluation="central")
    if yardstick == "head-only":
        return {"": _head_only(alone, recipe)}
    if yardstick == "local-only":
        # Each client trains as often as it would have been asked to, and is scored like the rest.
        return {
            f"client-{client}": alone.replace(
                only_client=client, num_server_rounds=turns[client], eval_every=0
            )
            for client in data.client_names
        }
    sizes = [
        min(size, config.schedule.max_local_examples or size)
        for size in data.client_examples().tolist()
    ]
    per_round = math.ceil(
        sum(sizes[client] * count for client, count in turns.items()) / max(1, len(rounds))
    )
    return {"": alone.replace(pooled=True, max_local_examples=per_round)}


def _head_only(config: Config, recipe: Recipe) -> Config:
    if can_fit_head(config, recipe.task):
        every_row = {"pooled": True, "max_local_examples": 0}
        return config.replace(classifier="fitted", num_server_rounds=0, **every_row)
    if has_head(recipe.model.auto_class):
        return config.replace(learning_rate=0)
    return config.replace(num_server_rounds=0)


def personal_runs(shared: RunFolder, changes: Mapping[str, Any]) -> dict[str, Config]:
    if not (shared.started and shared.finished()):
        raise UserError("The run that it adapts has not finished.")
    config = personal_config(shared.config(), shared.path, changes)
    clients = range(shared.about["client-count"])
    return {f"client-{client}": config.replace(only_client=client) for client in clients}
