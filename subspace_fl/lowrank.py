"""Algebra on low-rank matrices B·A, without forming them. Leading dimensions are batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NEGLIGIBLE = 1e-6  # of the largest singular value: float32 rounding
PEFT_ROW_NORM = 3**-0.5
# Directions this much weaker than B's strongest are float32 rounding, not column space.
RANK_TOLERANCE = 1e-5
GRAM_ELEMENTS = 2**21  # bounds the memory of `movement_gram` at any number of clients


class Factors(NamedTuple):
    """The matrix B·A."""

    b: Tensor  # (..., d_out, r)
    a: Tensor  # (..., r, d_in)

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


class SVD(NamedTuple):
    u: Tensor  # (..., d_out, r), orthonormal columns
    s: Tensor  # (..., r), descending
    vt: Tensor  # (..., r, d_in), orthonormal rows

    def orthonormal_b(self) -> Factors:
        """B = U, A = Σ·Vᵀ."""
        return Factors(self.u, self.s[..., :, None] * self.vt)

    def orthonormal_a(self) -> Factors:
        """B = U·Σ, A = Vᵀ."""
        return Factors(self.u * self.s[..., None, :], self.vt)

    def balanced(self) -> Factors:
        """B = U·√Σ, A = √Σ·Vᵀ.

        A direction that is zero in both would never get a gradient, so it restarts as in PEFT.
        """
        alive, roots = self.s > NEGLIGIBLE * self.s[..., :1], self.s.sqrt()
        of_b, of_a = torch.where(alive, roots, 0), torch.where(alive, roots, PEFT_ROW_NORM)
        return Factors(self.u * of_b[..., None, :], of_a[..., :, None] * self.vt)


def weighted_mean(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Σ p_k·T_k for weights that sum to 1. Equal tensors give that tensor exactly."""
    mean = tensors[0].clone()
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        mean.add_(tensor - tensors[0], alpha=weight)
    return mean


def mean_of_factors(pairs: Sequence[Factors], weights: Sequence[float]) -> Factors:
    """(Σ p_k·B_k, Σ p_k·A_k), whose product is not the mean of the products."""
    bs, as_ = zip(*pairs, strict=True)
    return Factors(weighted_mean(bs, weights), weighted_mean(as_, weights))


def weighted_sum(pairs: Sequence[Factors], weights: Sequence[float]) -> Factors:
    """Σ p_k·B_k·A_k, exactly, as one pair whose rank is the sum of the ranks."""
    return Factors(
        torch.cat([weight * pair.b for pair, weight in zip(pairs, weights, strict=True)], -1),
        torch.cat([pair.a for pair in pairs], -2),
    )


def difference(pair: Factors, reference: Factors) -> Factors:
    """B·A − B_g·A_g as [B − B_g, B_g]·[A; A − A_g].

    Both terms are small near the reference. Expanding ‖B·A − B_g·A_g‖² instead subtracts large
    numbers, and float32 loses the answer.
    """
    return Factors(
        torch.cat([pair.b - reference.b, reference.b], -1),
        torch.cat([pair.a, pair.a - reference.a], -2),
    )


def squared_norm(pair: Factors) -> Tensor:
    """‖B·A‖², summed over the batch."""
    return ((pair.b.mT @ pair.b) * (pair.a @ pair.a.mT)).sum()


def movement_gram(pairs: Sequence[Factors], reference: Factors) -> Tensor:
    """The float64 matrix of ⟨D_j, D_k⟩ for D_k = B_k·A_k − B_g·A_g, summed over (layers, ·, ·).

    As in `difference`, D_k = δB_k·A_k + B_g·δA_k. All share B_g, so only the first term needs
    products that grow with (clients × rank)².
    """
    count, rank = len(pairs), reference.rank
    b_g, a_g = reference.b.double()[:, None], reference.a.double()[:, None]
    delta_bt = torch.stack([pair.b.mT for pair in pairs], 1).double().sub_(b_g.mT)
    a = torch.stack([pair.a for pair in pairs], 1).double()  # (layers, count, r, d_in)
    delta_a = a - a_g

    def rows_gram(blocks: Tensor, some: slice) -> Tensor:
        return blocks[:, some].flatten(1, 2) @ blocks[:, : some.stop].flatten(1, 2).mT

    def against_delta_a(blocks: Tensor) -> Tensor:
        return (blocks.flatten(2) @ delta_a.flatten(2).mT).sum(0)

    first = a.new_zeros(count, count)  # its lower triangle, a few clients at a time
    step = max(1, GRAM_ELEMENTS // (len(a) * count * rank**2))
    for some in (slice(start, start + step) for start in range(0, count, step)):
        products = rows_gram(delta_bt, some).mul_(rows_gram(a, some)).sum(0)
        first[some, : some.stop] = (
            products.unflatten(1, (-1, rank)).unflatten(0, (-1, rank)).sum((1, 3))
        )
    first = first.tril() + first.tril(-1).T
    overlaps = (delta_bt.flatten(1, 2) @ b_g[:, 0]).unflatten(1, (count, rank))  # δB_kᵀ·B_g
    cross = against_delta_a(overlaps.mT @ a)
    return first + cross + cross.T + against_delta_a((b_g.mT @ b_g) @ delta_a)


def svd(pair: Factors, rank: int) -> SVD:
    """The leading `rank` singular triplets of B·A. U and V stay orthonormal at any true rank."""
    width = min(pair.b.shape[-2], pair.a.shape[-1])
    if rank > width:
        raise ValueError(f"A layer of width {width} has no SVD of rank {rank}.")
    if pair.rank > max(rank, width // 2):
        pair = _project_dense(pair, rank)
    q_b, r_b = torch.linalg.qr(pair.b)
    q_a, r_a = torch.linalg.qr(pair.a.mT)
    core_u, s, core_vt = torch.linalg.svd(r_b.double() @ r_a.double().mT, full_matrices=False)
    u = q_b @ core_u[..., :rank].to(q_b.dtype)
    vt = core_vt[..., :rank, :].to(q_a.dtype) @ q_a.mT
    # LAPACK picks signs freely. Make each column's largest entry positive, so that runs repeat.
    signs = u.gather(-2, u.abs().argmax(-2, keepdim=True)).sign()
    return SVD(u * signs, s[..., :rank].to(u.dtype), vt * signs.mT)


def _project_dense(pair: Factors, rank: int) -> Factors:
    """B·A's best approximation of that rank, for stacks so wide that going dense is cheaper."""
    if pair.b.ndim > 2:
        layers = [_project_dense(Factors(b, a), rank) for b, a in zip(*pair, strict=True)]
        return Factors(*(torch.stack(parts) for parts in zip(*layers, strict=True)))
    if pair.b.shape[0] > pair.a.shape[1]:
        transposed = _project_dense(Factors(pair.a.T, pair.b.T), rank)
        return Factors(transposed.a.T, transposed.b.T)
    dense = (pair.b @ pair.a).double()
    basis = torch.linalg.eigh(dense @ dense.T).eigenvectors[:, -rank:]
    return Factors(basis.to(pair.b.dtype), (basis.T @ dense).to(pair.a.dtype))


def basis_overlap(b: Tensor, other: Tensor) -> Tensor:
    """‖Qᵀ·Q_other‖ / √(the smaller rank), where Q spans B; NaN where a B is zero."""
    q, rank = _column_basis(b)
    other_q, other_rank = _column_basis(other)
    overlap = torch.linalg.matrix_norm(q.mT @ other_q)
    return (overlap / torch.minimum(rank, other_rank).sqrt()).clamp(max=1)


def _column_basis(b: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal columns that span B's, padded with zero columns, and how many there are."""
    b = b.double()
    values, vectors = torch.linalg.eigh(b.mT @ b)
    kept = values > RANK_TOLERANCE**2 * values[..., -1:]
    whitening = vectors * torch.where(kept, values.rsqrt(), 0)[..., None, :]
    return b @ whitening, kept.sum(-1).double()
