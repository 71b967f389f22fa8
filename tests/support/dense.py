"""The formulas as written, on dense float64 matrices: what the factored code is held against."""

from itertools import permutations

import numpy as np
import torch

SHAPES = [(12, 9), (12, 9), (7, 14)]
HEAD = "base_model.model.classifier.weight"


def names(layer):
    return tuple(f"base_model.model.layer.{layer}.dense.lora_{f}.weight" for f in "BA")


def random_adapter(seed, rank=3):
    generator = torch.Generator().manual_seed(seed)
    adapter = {HEAD: torch.randn(2, 5, generator=generator)}
    for layer, (d_out, d_in) in enumerate(SHAPES):
        b, a = names(layer)
        adapter[b] = torch.randn(d_out, rank, generator=generator)
        adapter[a] = torch.randn(rank, d_in, generator=generator)
    return adapter


def nudged(adapter, size, seed):
    generator = torch.Generator().manual_seed(seed)
    return {n: t + size * torch.randn(t.shape, generator=generator) for n, t in adapter.items()}


def factors(adapter):
    return [tuple(adapter[n].double().numpy() for n in names(i)) for i in range(len(SHAPES))]


def flat(adapter, scale=1.0):
    return np.concatenate([(scale * b @ a).ravel() for b, a in factors(adapter)])


def truncated_svd(matrix, rank):
    u, s, vt = np.linalg.svd(matrix)
    return u[:, :rank], s[:rank], vt[:rank]


def column_space(matrix):
    u, s, _ = np.linalg.svd(matrix, full_matrices=False)
    return u[:, s > 1e-5 * s[0]]


def diagnostics(clients, p, before, after, scale):
    norm = np.linalg.norm

    def mean_or_none(values):
        return np.mean(values) if values else None

    def ratio(top, bottom):
        return top / bottom if bottom > 1e-12 else None

    def cosines(pairs):
        return mean_or_none(
            [x @ y / norm(x) / norm(y) for x, y in pairs if min(norm(x), norm(y)) > 1e-12]
        )

    whole = np.array([flat(client, scale) for client in clients])
    moves = whole - flat(before, scale)
    found = {}
    for prefix, vectors in (("", whole), ("update_", moves)):
        found[prefix + "client_global_cosine"] = cosines((v, p @ vectors) for v in vectors)
        found[prefix + "pairwise_cosine"] = cosines(permutations(vectors, 2))
        found[prefix + "cancellation_ratio"] = ratio(norm(p @ vectors), p @ norm(vectors, axis=1))
    overlaps = []
    for client in clients:
        for (b, _), (global_b, _) in zip(factors(client), factors(after), strict=True):
            q, global_q = column_space(b), column_space(global_b)
            if smaller := min(q.shape[1], global_q.shape[1]):
                overlaps.append(norm(q.T @ global_q) / np.sqrt(smaller))
    return found | {
        "basis_overlap": mean_or_none(overlaps),
        "update_own_terms": p**2 @ norm(moves, axis=1) ** 2,
        "update_cross_terms": sum(
            p[j] * p[k] * moves[j] @ moves[k] for j, k in permutations(range(len(p)), 2)
        ),
        "aggregation_error": ratio(norm(flat(after, scale) - p @ whole), norm(p @ moves)),
        "client_drift": p @ norm(moves, axis=1) ** 2,
    }
