"""The parts of a run, for tests that need less than a whole one."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from subspace_fl import experiment
from subspace_fl.config.run_config import parse
from subspace_fl.data.reader import Reader, find_task
from subspace_fl.data.sources import training_sources
from subspace_fl.model.lora import LoraModel

ROOT = Path(__file__).parents[2]


def read(location, labelled=True, **keys):
    """The rows that a run would read from a file."""
    config = parse({}).replace(data=str(location), **keys)
    sources, task = training_sources(config.datasets), config.basics.task
    task = find_task(config.datasets, config.reading) if task == "auto" else task
    reader = Reader(task, config.reading, labelled=labelled)
    return [entry.row for source in sources for chunk in reader.entries(source) for entry in chunk]


def prepare(config):
    recipe, data = experiment.prepare(config)
    return SimpleNamespace(recipe=recipe, task=recipe.task, spec=recipe.model, data=data)


def on_machine(spec, **keys):
    return replace(spec, machine=replace(spec.machine, **keys))


def loaded_model(spec, rank=2, lora_alpha=4, **machine):
    """A model with a fresh adapter in it."""
    model = LoraModel(on_machine(spec, **machine))
    model.load(model.new_adapter(rank, seed=0), lora_alpha)
    return model
