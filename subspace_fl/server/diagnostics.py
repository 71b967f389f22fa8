"""The geometry of a round: how the clients' updates align, and how much of them cancels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from subspace_fl.lowrank import Factors, basis_overlap, movement_gram
from subspace_fl.model.adapter import Adapter, layer_groups, layer_names, stack

KEYS = (
    "basis_overlap",
    "client_global_cosine",
    "pairwise_cosine",
    "cancellation_ratio",
    "update_client_global_cosine",
    "update_pairwise_cosine",
    "update_cancellation_ratio",
    "update_own_terms",
    "update_cross_terms",
    "aggregation_error",
    "client_drift",
)

# A squared norm this far below the terms that it was summed from is float64 rounding, not signal.
ROUNDING = 1e-14
CLIENTS_KEPT = 200  # in the matrix of cosines, which goes into every checkpoint


@dataclass(frozen=True)
class Geometry:
    """None stands for an undefined value, such as the cosine with a zero update."""

    metrics: dict[str, float | None]
    update_cosines: list[list[float | None]]  # client by client, for the first few
    layer_overlaps: dict[str, float | None]

    def details(self, clients: list[str]) -> dict[str, object]:
        """What the report draws of the last round."""
        matrices = {"update_cosines": self.update_cosines, "layer_overlaps": self.layer_overlaps}
        return {"clients": clients[:CLIENTS_KEPT], **matrices}


def measure(
    clients: Sequence[Adapter],
    weights: Sequence[float],
    before: Adapter,
    after: Adapter,
    scale: float = 1.0,
) -> Geometry:
    """Diagnose a round that went from the global adapter `before` to `after`; ΔW = scale·B·A."""
    count = len(clients)
    gram = torch.zeros(count + 2, count + 2, dtype=torch.float64)
    overlaps: dict[str, Tensor] = {}
    for layers in layer_groups(before, copies=count + 2):
        pairs = [stack(client, layers) for client in clients]
        old, new = stack(before, layers), stack(after, layers)
        nothing = Factors(old.b, torch.zeros_like(old.a))
        gram += scale**2 * movement_gram([*pairs, new, nothing], old)
        overlap = basis_overlap(torch.stack([pair.b for pair in pairs], 1), new.b[:, None])
        overlaps.update(zip(layers, overlap, strict=True))

    # Every quantity is an inner product of combinations of the movements D_k, D_new and D_nothing.
    p = torch.tensor(weights, dtype=torch.float64)
    units = torch.eye(count + 2, dtype=torch.float64)
    updates, adapters = units[:count], units[:count] - units[-1]
    mean_update = p @ updates
    drifts = _norms(updates, gram) ** 2
    gained = _norms(mean_update, gram)
    own_terms = (p**2 * drifts).sum()
    adapter_metrics, _ = _alignment(adapters, p, gram)
    update_metrics, cosines = _alignment(updates, p, gram)
    metrics = {
        "basis_overlap": torch.stack(list(overlaps.values())).nanmean(),
        **adapter_metrics,
        **{f"update_{key}": value for key, value in update_metrics.items()},
        "update_own_terms": own_terms,
        "update_cross_terms": gained**2 - own_terms,
        "aggregation_error": _norms(units[-2] - mean_update, gram) / gained,
        "client_drift": p @ drifts,
    }
    return Geometry(
        {key: _defined(metrics[key]) for key in KEYS},
        [
            [None if value != value else value for value in row]
            for row in cosines[:CLIENTS_KEPT, :CLIENTS_KEPT].tolist()
        ],
        {layer: _defined(overlaps[layer].nanmean()) for layer in layer_names(before)},
    )


def _norms(combinations: Tensor, gram: Tensor) -> Tensor:
    squared = ((combinations @ gram) * combinations).sum(-1)
    noise = ROUNDING * (combinations**2 @ gram.diagonal().abs())
    return torch.where(squared > noise, squared, 0).sqrt()


def _alignment(vectors: Tensor, p: Tensor, gram: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The cosines and the cancellation of a set of vectors, and their matrix of cosines."""
    with_mean = torch.cat([vectors, (p @ vectors)[None]])
    norms = _norms(with_mean, gram)
    lengths = torch.where(norms > 0, norms, torch.nan)
    cosines = (with_mean @ gram @ with_mean.T / lengths.outer(lengths)).clamp(-1, 1)
    between = cosines[:-1, :-1]
    metrics = {
        "client_global_cosine": cosines[-1, :-1].nanmean(),
        "pairwise_cosine": between[~torch.eye(len(p), dtype=torch.bool)].nanmean(),
        "cancellation_ratio": norms[-1] / (p @ norms[:-1]),
    }
    return metrics, between


def _defined(value: Tensor) -> float | None:
    return value.item() if value.isfinite() else None
