"""A site's personal model, and the one that it would have alone. Both are runs of one client."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from subspace_fl import experiment
from subspace_fl.common.console import log, quiet
from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading
from subspace_fl.config.run_config import SECTIONS, Config, key_name, parse
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import Source, find_sources
from subspace_fl.data.store import open_store
from subspace_fl.experiment import reference
from subspace_fl.model.lora import ModelSlot
from subspace_fl.report import overview, sites, write_report
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import Gain, read_gain, scores_in
from subspace_fl.runs.peft_folder import read_reference
from subspace_fl.server import warm_start
from subspace_fl.server_app import run_in_process
from subspace_fl.training import scoring

# In a single round, the reference of Subspace-Reg's penalty is the shared adapter throughout.
PERSONAL = {
    "strategy": "subspace-reg",
    "mu-share": 0.5,
    "classifier": "personal",
    "num-server-rounds": 1,
    "local-epochs": 2,
    "batch-size": 16,
    "server-momentum": 0,
    "averaging": 0,
    "eval-every": 0,
}
ONE_CLIENT = {"partitioner": "iid", "num-clients": 1, "partition-by": "", "client-ranks": ""}
INPUTS = ("basics", "datasets", "reading", "partitioning", "loss", "answers", "machine")


def personal_config(shared: Config, start: Path, changes: Mapping[str, Any]) -> Config:
    """Adapts the adapter in `start`, on the data and the machine of the config `shared`."""
    keys = _inputs(shared) | {"labels": "", "client-ranks": "", "init-adapter": str(start)}
    examples = shared.schedule.max_local_examples * shared.rules.num_server_rounds
    own_mu = {"mu-share": 0} if "mu" in changes else {}
    return parse(keys | PERSONAL | {"max-local-examples": examples} | own_mu | dict(changes))


def personalize(
    shared: RunFolder, site: Config, changes: Mapping[str, Any], everyone: str, *, alone: bool
) -> None:
    """`site` is the shared run's config with this site's data, and the folder to write."""
    site = site.replace(**ONE_CLIENT, pooled=False, only_client=-1)
    sources = find_sources(everyone) if everyone else []
    reader = _reader_for(sources[0], site) if sources else None
    config = personal_config(site, shared.path, changes)
    config, slot = config.replace(output_dir=site.output.output_dir, resume=True), ModelSlot()
    personal = RunFolder(run_in_process(config, report=False, slot=slot))
    folders = {"federated": shared, "personal": personal}
    if alone:
        log.info("\nFor comparison, a model is now trained on these rows alone.")
        config = _alone_config(site, personal).replace(resume=True)
        folders["alone"] = RunFolder(run_in_process(config, report=False, slot=slot))

    gain = _measure(folders, sources, reader, slot)
    if not sources:
        gain.everyone = _told(shared)
    for folder in (personal, shared) if shared.is_a_nodes else (personal,):
        gain.write(folder.path)
        write_report(folder.path)
    print(f"\n{sites.as_text({'here': gain})}")
    log.info("\n%-10s %s", "report", personal.path / "report.html")


def _inputs(config: Config) -> dict[str, Any]:
    return _given(config, *INPUTS) | {"privacy-unit-column": config.privacy.privacy_unit_column}


def _given(config: Config, *sections: str) -> dict[str, Any]:
    names = {key_name(key.name) for section in sections for key in fields(SECTIONS[section])}
    return {name: value for name, value in config.given.items() if name in names}


def _alone_config(site: Config, personal: RunFolder) -> Config:
    """It trains as the federation did or, since it needs no noise, with the plain defaults."""
    keys = _given(personal.config(), *INPUTS, "lora") | _inputs(personal.config())
    if not site.privacy.is_on:
        rounds = ("num-server-rounds", "server-momentum", "averaging")
        keys |= _given(site, "schedule") | {key: site.as_dict()[key] for key in rounds}
    own = {"strategy": "fedavg", "init-adapter": "", "eval-every": 0}
    return parse(keys | own | {"output-dir": str(personal.path / "alone")})


def _reader_for(everyone: Source, site: Config) -> Reader:
    """A file of everyone's rows has the site's column names, or else the usual ones."""
    try:
        (reader := Reader(site.basics.task, site.reading)).task_of(everyone)
    except DataError:
        (reader := Reader(site.basics.task, Reading())).task_of(everyone)
    return reader


def _measure(
    folders: Mapping[str, RunFolder],
    everyone: Sequence[Source],
    reader: Reader | None,
    slot: ModelSlot,
) -> Gain:
    """All models are scored on the same rows, which none of them has trained on."""
    history = folders["personal"].history()
    recipe, data = experiment.prepare(folders["personal"].config(), history)
    task, model, gain = recipe.task, slot.get(recipe.model), Gain(len(data.evaluation))
    views = [(gain.own, data.evaluation)]
    if reader:
        rows = open_store(everyone, reader, task).rows(task.labels)
        if (known := np.isin(rows.hashes, history.trained_rows)).all():
            raise DataError("Every row of --everyone was trained on. Name held-out rows.")
        if known.any():
            log.warning("%d of everyone's rows were trained on, and are not scored", known.sum())
        views.append((gain.everyone, rows[~known]))
    start = read_reference(folders["federated"])
    for name, folder in folders.items():
        fresh = model.new_adapter(recipe.lora.rank, recipe.seed)
        with quiet():
            adapter = warm_start.load_onto(fresh, str(folder.path), model, task, ())
        model.load(adapter, recipe.lora.lora_alpha)
        for scores, rows in views:
            rows = reference.attach(recipe, model, rows, start)
            scores[name] = scores_in(task.metrics(scoring.evaluate(model, task, rows)))
    return gain


def _told(shared: RunFolder) -> dict[str, dict[str, float]]:
    """The shared model's scores on everyone's rows, as its server found them."""
    if shared.is_a_nodes:
        return (read_gain(shared.path) or Gain()).everyone
    return {"federated": scores_in(overview.last_scores(shared))}
