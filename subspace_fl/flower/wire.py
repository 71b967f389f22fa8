"""On the wire an adapter is one flat array and a layout: Flower pays a round trip per array."""

import json
import math

import torch
from flwr.app import ConfigRecord, RecordDict

from subspace_fl.adapter import Adapter
from subspace_fl.flower.records import from_record, to_record


def flatten(adapter: Adapter, key: str = "arrays") -> RecordDict:
    layout = json.dumps({name: tensor.shape for name, tensor in adapter.items()})
    flat = torch.cat([tensor.flatten() for tensor in adapter.values()])
    return RecordDict(
        {key: to_record({"values": flat}), f"{key}-layout": ConfigRecord({"shapes": layout})}
    )


def unflatten(content: RecordDict, key: str = "arrays") -> Adapter:
    """Raises ValueError if the layout does not describe the array."""
    try:
        shapes = json.loads(str(content[f"{key}-layout"]["shapes"]))
        flat = from_record(content.array_records[key])["values"]
        parts = flat.split([math.prod(shape) for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    except (LookupError, TypeError, AttributeError, RuntimeError, EOFError) as error:
        raise ValueError("The arrays do not match their layout.") from error
