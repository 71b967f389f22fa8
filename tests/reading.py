"""The rows that a run would read from a file."""

from subspace_fl.config import parse
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import find_sources


def read(location, **keys):
    config = parse({}).replace(**keys)
    sources = find_sources(str(location), config.data_config, config.data_split)
    reader = Reader(config.replace(task=Reader(config).task_of(sources[0])))
    return [entry.row for source in sources for chunk in reader.entries(source) for entry in chunk]
