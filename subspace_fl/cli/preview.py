"""`subspace-fl check`: everything about a run that can be known without training."""

import numpy as np

from subspace_fl import experiment, strategies
from subspace_fl.common.console import log, size
from subspace_fl.config.run_config import Config
from subspace_fl.data.federated import FederatedData
from subspace_fl.experiment import Recipe, privacy, summary
from subspace_fl.model.loading import adapter_sizes
from subspace_fl.server import from_sums, head_fit, steps, warm_start
from subspace_fl.server.deployed_config import for_deployment
from subspace_fl.server.method import Method

CLIENTS_SHOWN = 30
GROUPS_SHOWN = 4
CHARACTERS_SHOWN = 600


def preview(config: Config) -> None:
    method, history = strategies.build(config), warm_start.history(config.lora.init_adapter)
    adopted = warm_start.adopt_settings(config)
    recipe, data = experiment.prepare(adopted, history, add_classes=not config.reading.labels)
    log.info("%-10s %s for %s", "model", recipe.model.model, recipe.task.name)
    summary.log_data(recipe, data)
    print("", *_first_row(recipe, data), "", sep="\n", flush=True)  # also if there is no split
    summary.log_clients(recipe, data)
    only_sums = _log_privacy(recipe, method, data)
    print("", *_clients(data), "", _traffic(recipe, data, method, only_sums), sep="\n")


def preview_deployment(config: Config) -> None:
    method, config = strategies.build(config), for_deployment(warm_start.adopt_settings(config))
    recipe = experiment.settle(config)
    adapter_sizes(recipe.model, recipe.lora.rank)  # checks the rank
    log.info("%-10s %s for %s", "model", recipe.model.model, recipe.task.name)
    _log_privacy(recipe, method, None)


def _log_privacy(recipe: Recipe, method: Method, data: FederatedData | None) -> bool:
    """Returns whether the server would get only sums."""
    config = recipe.config
    if only_sums := from_sums.is_wanted(config, simulated=data is not None):
        from_sums.check_method(method)
    plan = privacy.make_plan(config) if config.privacy.is_on else None
    privacy.log_plan(plan, config, data, only_sums=only_sums)
    return only_sums


def _first_row(recipe: Recipe, data: FederatedData) -> list[str]:
    task, example, texts = recipe.task, data.rows[0], []
    scored = recipe.model.auto_class.endswith("LM")
    for ids, marks in zip(example.ids, example.marks, strict=True):
        edges = np.flatnonzero(np.diff(marks * scored, prepend=0))
        pieces = [repr(task.tokenizer.decode(part))[1:-1] for part in np.split(ids, edges)]
        half = CHARACTERS_SHOWN // 2
        pieces = [f"{p[:half]} … {p[-half:]}" if len(p) > CHARACTERS_SHOWN else p for p in pieces]
        texts.append(
            "".join(f"⟦{piece}⟧" if odd % 2 else piece for odd, piece in enumerate(pieces))
        )
    title = "A row as the model sees it" + "; the loss is on the part in ⟦ ⟧" * scored + ":"
    return [title, *task.show(example, texts)]


def _clients(data: FederatedData) -> list[str]:
    counts, (mix_names, mixes) = data.client_sizes(), data.label_mix()
    lines = [f"{'client':<16}{'rows':>8}  most common"]
    for client, name in list(data.client_names.items())[:CLIENTS_SHOWN]:
        mix = mixes[client]
        common = [
            i for i in np.argsort(-mix, kind="stable")[:GROUPS_SHOWN] if mix[i] and mix_names[i]
        ]
        shares = ", ".join(f"{mix_names[i]!r} {mix[i] / counts[client]:.0%}" for i in common)
        more = int(np.count_nonzero(mix)) - GROUPS_SHOWN
        lines.append(
            f"{repr(name)[1:-1]:<16}{counts[client]:>8}  {shares}"
            + f" and {more} more" * (more > 0)
        )
    if len(data.client_names) > CLIENTS_SHOWN:
        lines.append(f"and {len(data.client_names) - CLIENTS_SHOWN} more clients")
    return lines


def _traffic(recipe: Recipe, data: FederatedData, method: Method, only_sums: bool) -> str:
    rank, ranks = recipe.lora.rank, data.client_ranks()
    method.check_ranks(ranks.values(), rank)
    sizes = adapter_sizes(recipe.model, rank)
    asked = steps.sample(data.client_names, recipe.rules, recipe.seed, server_round=1)
    rank_share = sum(ranks.get(client, rank) for client in asked) / rank

    def traffic(factors: str, width: int) -> str:
        share = len(asked) if only_sums else rank_share  # all in a sum get and send the same
        return size(width * (share * sum(sizes[f] for f in factors) + len(asked) * sizes["head"]))

    uploaded = method.objective(server_round=1, layer_count=1).trained_factors
    up = f"at most {traffic(uploaded, 8)}" if only_sums else traffic(uploaded, 4)
    copies = 1 + bool(recipe.task.has_reference and recipe.lora.init_adapter)
    down = traffic("ab", 4 * copies)
    line = f"A round of {len(asked)} clients sends {down} down and {up} up."
    if recipe.schedule.classifier == "fitted":
        numbers = head_fit.SUMS * sizes["head"] * (4 + 8) + 4 * (sizes["a"] + sizes["b"])
        line += f" A fit of the head takes up to about {size(len(data.client_names) * numbers)}."
    return line
