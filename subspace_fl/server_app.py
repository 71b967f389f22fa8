"""The ServerApp: it joins a method, a run and one of the three engines.

Model libraries are imported late, so that a mistake in the config or the data is answered at once.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from subspace_fl import strategies
from subspace_fl.common.console import log, show_log
from subspace_fl.common.errors import listing
from subspace_fl.config.formats import FORMAT
from subspace_fl.config.run_config import DEFAULTS, Config, parse, with_absolute_paths
from subspace_fl.data.sources import training_sources
from subspace_fl.report import write_report
from subspace_fl.runs.folder import RunFolder, inherit
from subspace_fl.transport import engine
from subspace_fl.transport.waiting import wait_for_nodes

if TYPE_CHECKING:
    from subspace_fl.model.lora import ModelSlot
    from subspace_fl.server.run import Run
    from subspace_fl.transport.clients import Clients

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
    config = inherit(engine.resolve_paths(parse(given)))
    rules = config.rules
    if engine.is_simulation():
        warming_up = engine.warm_up(grid, wait_for_nodes(grid.get_node_ids, 1, rules.round_timeout))

    def connect(run: "Run") -> "Clients":
        from subspace_fl.transport.deployment import Deployment
        from subspace_fl.transport.simulation import Simulation

        if data := run.data:
            return Simulation(
                data.client_names, data.client_ranks(), grid, run.briefing, warming_up
            )

        def check_rank(rank: int) -> None:
            run.method.check_ranks([rank], run.recipe.lora.rank)

        nodes = Deployment(grid, run.briefing, rules.round_timeout, check_rank)
        nodes.assemble(max(rules.min_nodes, rules.min_replies), resuming=run.folder.started)
        return nodes

    _serve(config, connect, simulated=engine.is_simulation())


def run_in_process(
    config: Config,
    *,
    report: bool = True,
    slot: "ModelSlot | None" = None,
    new_format: int = FORMAT,
) -> Path:
    """Simulate a run in this process. Returns its folder."""

    def connect(run: "Run") -> "Clients":
        from subspace_fl.client.work import Client
        from subspace_fl.transport.clients import InProcess

        assert run.data is not None
        client = Client(run.recipe, run.data, run.model, plan=run.plan)
        return InProcess(run.data.client_names, run.data.client_ranks(), client.answer)

    config = with_absolute_paths(config, Path.cwd())
    return _serve(config, connect, simulated=True, report=report, slot=slot, new_format=new_format)


def _serve(
    config: Config,
    connect: Callable[["Run"], "Clients"],
    *,
    simulated: bool,
    report: bool = True,
    slot: "ModelSlot | None" = None,
    new_format: int = FORMAT,
) -> Path:
    with RunFolder.claim(config.output, new_format) as folder:
        log.info("%-10s %s", "folder", folder.path)
        if simulated and config.basics.task == "auto":
            training_sources(config.datasets)
            from subspace_fl.data.reader import find_task

            config = config.replace(task=find_task(config.datasets, config.reading))
        method, unused = strategies.build(config), strategies.unused_keys(config.method.strategy)
        config = strategies.with_all_options(config, method)
        if idle := [key for key in unused if config.as_dict()[key] != DEFAULTS[key]]:
            log.warning("%-10s %s does not use %s", "method", config.method.strategy, listing(idle))

        from subspace_fl.model.lora import ModelSlot
        from subspace_fl.server.run import Run

        run = Run(config, folder, method, slot or ModelSlot(), simulated=simulated)
        if not run.restore_if_finished():
            run.carry_out(connect(run), unused)
        log.info("%-10s %s", "adapter", folder.adapter_path)
        if report:
            log.info("%-10s %s", "report", write_report(folder.path))
    return folder.path
