"""`subspace-fl check`: everything about a run that can be known without training."""

import numpy as np

from subspace_fl import warm_start
from subspace_fl.config import Config
from subspace_fl.console import log, size
from subspace_fl.experiment import Experiment, log_clients, log_data, model_spec, prepare

CLIENTS_SHOWN = 30
GROUPS_SHOWN = 4
CHARACTERS_SHOWN = 600


def check(config: Config) -> None:
    experiment = prepare(warm_start.adopt_settings(config), warm_start.history(config))
    log.info("%-10s %s for %s", "model", config.model, experiment.config.task)
    log_data(experiment)
    print("", *_first_row(experiment), "", sep="\n", flush=True)  # also if there is no split
    log_clients(experiment)
    traffic = _traffic(experiment)
    print("", *_clients(experiment), "", traffic, sep="\n")


def _first_row(experiment: Experiment) -> list[str]:
    task, data = experiment.task, experiment.data
    example = data.rows[0]
    scored = task.causal and not data.labels
    lines = ["A row as the model sees it" + "; the loss is on the part in ⟦ ⟧" * scored + ":"]
    for index, (ids, marks) in enumerate(zip(example.ids, example.marks, strict=True)):
        edges = np.flatnonzero(np.diff(marks * scored, prepend=0))
        pieces = [repr(task.tokenizer.decode(part))[1:-1] for part in np.split(ids, edges)]
        half = CHARACTERS_SHOWN // 2
        pieces = [f"{p[:half]} … {p[-half:]}" if len(p) > CHARACTERS_SHOWN else p for p in pieces]
        text = "".join(f"⟦{piece}⟧" if odd % 2 else piece for odd, piece in enumerate(pieces))
        right = experiment.config.task == "multiple-choice" and index == example.target
        lines.append(f"{'✓' if right else ' '} {text}")
    if data.labels:
        lines.append(f"  label: {data.labels[example.target]!r}, one of {len(data.labels)}")
    return lines


def _clients(experiment: Experiment) -> list[str]:
    data = experiment.data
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


def _traffic(experiment: Experiment) -> str:
    from subspace_fl.strategies import strategy_class
    from subspace_fl.training.checkpoint import open_checkpoint
    from subspace_fl.training.pretrained import adapter_sizes

    config, clients = experiment.config, experiment.data.client_names
    strategy = config.build(strategy_class(config.strategy))
    ranks = config.dealt_ranks or [config.rank]
    strategy.check_ranks(ranks, config.rank)
    sizes = adapter_sizes(open_checkpoint(config.model), model_spec(config), config.rank)
    asked = strategy.sample(clients, server_round=1)
    rank_share = sum(ranks[client % len(ranks)] for client in asked) / config.rank

    def traffic(factors: str) -> str:
        numbers = rank_share * sum(sizes[factor] for factor in factors) + len(asked) * sizes["head"]
        return size(4 * numbers)

    uploaded = strategy.objective(server_round=1, layer_count=1).trained_factors
    return f"A round of {len(asked)} clients sends {traffic('ab')} down and {traffic(uploaded)} up."
