"""Mean pooling for BERT, whose head reads only the first token, out of BERT's own parts.

One more layer attends to all tokens alike and passes their mean on, and the pooler becomes an
identity. Stock PEFT makes room for that layer with `layer_replication`.
"""

from typing import Any

import torch
from torch import Tensor

LOUD = 2.0**10  # the mean drowns the first token, which the layer's residual adds to it
QUIET = 2.0**-4  # keeps the pooler's tanh nearly straight


def is_possible(config: Any) -> bool:
    """Of the encoders, PEFT can add a layer to BERT alone."""
    return config.model_type == "bert" and not config.is_decoder


@torch.no_grad()
def install(model: Any) -> list[str]:
    """Returns the names of the modules that an adapter must now carry."""
    layers, pooler = model.bert.encoder.layer, model.bert.pooler.dense
    layer = type(layers[-1])(model.config, len(layers)).to(pooler.weight)
    for parameter in (*layer.parameters(), *pooler.parameters()):
        parameter.zero_()
    layer.attention.self.value.weight.fill_diagonal_(1)
    layer.attention.output.dense.weight.fill_diagonal_(LOUD)
    layer.attention.output.LayerNorm.weight.fill_(1)
    layer.output.LayerNorm.weight.fill_(1)
    pooler.weight.fill_diagonal_(QUIET)
    layers.append(layer)
    model.config.num_hidden_layers = len(layers)
    return [f"bert.encoder.layer.{len(layers) - 1}", "bert.pooler"]


def first_tokens(layer: Any, hidden: Tensor, lengths: Tensor) -> Tensor:
    """What `install`'s layer makes of each padded sequence's first token, without its products."""
    real = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
    mean = (hidden * real[..., None]).sum(1, keepdim=True) / lengths[:, None, None]
    return layer.output.LayerNorm(layer.attention.output.LayerNorm(LOUD * mean + hidden[:, :1]))


def replication(layers: int) -> list[tuple[int, int]]:
    """PEFT's `layer_replication` for a model that has this many layers with the new one."""
    return [(0, layers - 1), (layers - 2, layers - 1)]


def is_in(adapter_config: dict[str, Any]) -> bool:
    """Whether a saved adapter's config is that of `install`'s model."""
    found = [tuple(pair) for pair in adapter_config.get("layer_replication") or ()]
    carried = adapter_config.get("modules_to_save") or ()
    return bool(found) and found == replication(found[0][1] + 1) and "bert.pooler" in carried
