"""The ServerApp: config -> strategy -> rounds -> run folder, the same under every engine."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from subspace_fl import paths, warm_start
from subspace_fl.config import DEFAULTS, Config, items, parse
from subspace_fl.console import log, show_log
from subspace_fl.errors import UserError
from subspace_fl.experiment import log_clients, log_data, model_for, model_spec, prepare, task_for
from subspace_fl.flower import engine
from subspace_fl.flower.waiting import wait_for_nodes
from subspace_fl.runs.folder import Inputs, RunFolder, inherit
from subspace_fl.runs.formats import FORMAT

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    show_log()
    engine.hide_tracebacks_of_user_errors()
    given = {
        key: value
        for key, value in context.run_config.items()
        if key in grid.run.override_config or value != DEFAULTS.get(key)
    }
    config, simulated = inherit(engine.resolve_paths(parse(given))), engine.is_simulation(context)
    if simulated:
        from subspace_fl.flower.grids import OneAtATime

        nodes = wait_for_nodes(grid, 1, config.round_timeout)
        warming = grid.push_messages([Message(RecordDict(), n, "query.warm_up") for n in nodes])
        grid = OneAtATime(grid, dict(zip(warming, nodes, strict=True)))
    run(config, grid, simulated=simulated)


def run_in_process(config: Config, *, report: bool = True, new_format: int = FORMAT) -> Path:
    """Simulate a run in this process. Returns its folder."""
    from subspace_fl.flower.grids import InProcessGrid

    config = paths.resolve(config, Path.cwd())
    return run(config, InProcessGrid(), simulated=True, report=report, new_format=new_format)


def run(
    config: Config, grid: Grid, *, simulated: bool, report: bool = True, new_format: int = FORMAT
) -> Path:
    """Carry out a run whose paths are absolute."""
    with RunFolder.claim(config, new_format) as folder:
        config = warm_start.adopt_settings(config, folder)
        log.info("%-10s %s", "folder", folder.path)
        _train(config, grid, folder, simulated=simulated)
        log.info("%-10s %s", "adapter", folder.adapter_path)
        if report:
            from subspace_fl.report import write_report

            log.info("%-10s %s", "report", write_report(folder.path))
    return folder.path


def _train(config: Config, grid: Grid, folder: RunFolder, *, simulated: bool) -> None:
    data, named, history = None, bool(config.labels), folder.history()
    if simulated:
        if not folder.trained_rows_path.exists() and not history.legacy:
            history = warm_start.history(config)
        experiment = prepare(config, history)
        log_data(experiment)
        log_clients(experiment)
        config, task, data = experiment.config, experiment.task, experiment.data
    else:
        config = _for_deployment(config)
        task = task_for(config, legacy=history.legacy)
        config = config.replace(max_length=task.max_length)

    # Imported late: a mistake in the config or the data should not wait for PyTorch.
    from subspace_fl.flower.clients import Clients, SimulatedClients
    from subspace_fl.flower.roster import DeployedClients
    from subspace_fl.rounds import Rounds, first_adapter
    from subspace_fl.runs import peft_folder
    from subspace_fl.runs.recorder import Recorder
    from subspace_fl.strategies import outside, strategy_class
    from subspace_fl.training.checkpoint import open_checkpoint
    from subspace_fl.training.pretrained import adapter_sizes

    method = strategy_class(config.strategy)
    adapter_sizes(open_checkpoint(config.model), model_spec(config), config.rank)  # checks the rank
    # A server that does not evaluate needs the model only for its shapes and its fingerprint.
    own = config if simulated else config.replace(device="cpu", quantize=False)
    model = model_for(own, legacy=history.legacy)
    log.info("%-10s %s for %s, on %s", "model", config.model, config.task, model.describe())
    stores = data.stores if data else {}
    digests = {
        **{key: stores[key].digest if key in stores else None for key in ("data", "eval-data")},
        "init-adapter": warm_start.digest(config),
        "the strategy's code": outside.code_digest(method),
        "the model's chat template": None,
    }
    if config.task == "instruction":
        template = repr(task.tokenizer.chat_template).encode()
        digests["the model's chat template"] = hashlib.sha256(template).hexdigest()
    inputs = Inputs(data, model.fingerprint, digests)
    folder.check_unchanged(config, inputs)
    saved = folder.read_checkpoint()
    if saved and any(row["round"] >= config.num_server_rounds for row in folder.metrics()):
        # The adapter's folder is written again, in case it was lost or damaged.
        peft_folder.write_description(folder.adapter_path, config, model, task)
        peft_folder.write_weights(folder.adapter_path, model.frozen_extras() | saved.adapter)
        log.info("All %d rounds are done already.", config.num_server_rounds)
        return

    briefing = {
        "run": json.dumps(config.as_dict()),
        "run-id": folder.run_id,
        "format": folder.format,
        "code": paths.code_digest(),
        "base-model": model.fingerprint,
    }
    clients: Clients
    if data:
        clients = SimulatedClients(grid, briefing, data.client_names, config.dealt_ranks)
        if config.min_replies > len(clients.names):
            raise UserError(f"min-replies is above the number of clients, {len(clients.names)}.")
    else:
        clients = DeployedClients(grid, briefing, config.round_timeout)
        clients.assemble(max(config.min_nodes, config.min_replies), resuming=folder.started)
    strategy = config.build(method, ranks=clients.ranks, min_nodes=1)
    strategy.check_ranks(clients.ranks.values(), config.rank)
    state = saved or first_adapter(config, model, task, strategy, named=named)
    with closing(Recorder(folder, config, model, task, inputs, state)) as recorder:
        Rounds(config, strategy, clients, recorder, model, task, data).run(state)


def _for_deployment(config: Config) -> Config:
    """The server has no data, so the run config must say what the data would have."""
    for key in ("data", "eval-data", "client-ranks", "validation-fraction"):
        if config.as_dict()[key] != DEFAULTS[key]:
            raise UserError(f"{key} is for simulations. A node's operator sets its data and rank.")
    if config.evaluation == "central":
        raise UserError("A deployed server has no data, so evaluation cannot be 'central'.")
    task = "classification" if config.task == "auto" and config.labels else config.task
    if task == "auto" or (task == "classification" and len(items(config.labels)) < 2):
        raise UserError("A deployed run needs task, and for classification also its labels.")
    return config.with_task(task).replace(evaluation="federated")
