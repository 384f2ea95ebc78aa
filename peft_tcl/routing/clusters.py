"""Summarise embeddings as clusters and the scatter within them, and measure how close a text is to the clusters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

CLUSTERS = 48
LEAST_SIZE = 3  # A cluster of one would be a request's embedding, from which its text can be partly recovered.
ROUNDS = 25
MAX_RANK, TEXTS_A_RANK = 32, 4
# Chosen on the validation data of CLINC150 and SGD.
SHARPNESS = 20.0
RIDGE = 2.0  # times the mean variance, added in every direction
FULL_WEIGHT = 500  # texts, beyond which a task has no more say in the pooled scatter
CELLS_AT_A_TIME = 1 << 21  # texts times centres


@dataclass(frozen=True)
class Clusters:
    centres: torch.Tensor  # (clusters, width)
    counts: torch.Tensor  # (clusters,)


@dataclass(frozen=True)
class Scatter:
    """A covariance, as `directions.T @ directions + diag(variances)`, measured on `texts` texts."""

    directions: torch.Tensor
    variances: torch.Tensor
    texts: float

    @property
    def matrix(self) -> torch.Tensor:
        return (self.directions.T @ self.directions + self.variances.diag()).double()


def clustered(points: torch.Tensor, earlier: Clusters | None = None) -> tuple[Clusters, torch.Tensor]:
    """k-means over `points` and any `earlier` centres, and the summed squares `(width, width)` about the new centres.

    The result depends on nothing else: the random start has a generator of its own.
    """
    weights = torch.ones(len(points))
    if earlier is not None:
        points = torch.cat([points, earlier.centres])
        weights = torch.cat([weights, earlier.counts])
    members = _nearest(points, _spread_out(points, weights, min(CLUSTERS, max(int(weights.sum()) // LEAST_SIZE, 1))))
    for _ in range(ROUNDS):
        before = members
        members = _nearest(points, _means(points, weights, members).centres)
        if members.equal(before):
            break
    while len((found := _means(points, weights, members)).counts) > 1 and found.counts.min() < LEAST_SIZE:
        members = members.unique(return_inverse=True)[1]
        smallest = found.counts.argmin()
        far = found.centres.index_fill(0, smallest, 1e6)
        members = members.where(members != smallest, _nearest(points, far))
    apart = (points - found.centres[members.unique(return_inverse=True)[1]]) * weights.sqrt()[:, None]
    return found, (apart.T @ apart).double()


def _spread_out(points: torch.Tensor, weights: torch.Tensor, count: int) -> torch.Tensor:
    """The start of k-means++."""
    generator = torch.Generator().manual_seed(0)
    chosen = []
    distances = torch.full_like(weights, 4.0)
    for _ in range(min(count, len(points))):
        chosen.append(int(torch.multinomial(weights * distances + 1e-12, 1, generator=generator)))
        distances = distances.minimum((points - points[chosen[-1]]).square().sum(1))
    return points[chosen]


def _nearest(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return (centres.square().sum(1) - 2 * points @ centres.T).argmin(1)


def _means(points: torch.Tensor, weights: torch.Tensor, members: torch.Tensor) -> Clusters:
    """Of the clusters that have members, in order."""
    shares = (members == members.unique()[:, None]) * weights
    return Clusters(shares @ points / shares.sum(1, keepdim=True), shares.sum(1))


def low_rank(squares: torch.Tensor, texts: float) -> Scatter:
    """The scatter of `texts` texts with these summed squares. It has too few directions to span any one of them."""
    rank = min(MAX_RANK, int(texts) // TEXTS_A_RANK, len(squares) // 2)
    covariance = squares / texts
    values, vectors = torch.linalg.eigh(covariance)
    directions = (vectors * values.clamp(min=0).sqrt()).T[len(values) - rank :]
    return Scatter(directions.float(), (covariance.diag() - directions.square().sum(0)).clamp(min=0).float(), texts)


def whitening(scatters: Iterable[Scatter]) -> torch.Tensor:
    """A matrix that shrinks the directions in which requests vary without changing their subject."""
    total = torch.zeros(())
    weight = 0.0
    for scatter in scatters:
        total = total + min(scatter.texts, FULL_WEIGHT) * scatter.matrix
        weight = weight + min(scatter.texts, FULL_WEIGHT)
    identity = torch.eye(len(total), dtype=torch.float64)
    lower = torch.linalg.cholesky(total / weight + (RIDGE * total.diag().mean() / weight + 1e-9) * identity)
    return torch.linalg.solve_triangular(lower, identity, upper=False).T.float()


class Closeness:
    """For each set of clusters, `logsumexp(SHARPNESS * cosine + log share)` over its centres, after whitening."""

    def __init__(self, sets: Sequence[Clusters], whitening: torch.Tensor) -> None:
        self._whitening = whitening
        self._centres = pad_sequence([F.normalize(each.centres @ whitening) for each in sets], True).flatten(0, 1)
        self._shares = pad_sequence([(each.counts / each.counts.sum()).log() for each in sets], True, -torch.inf)

    def __call__(self, points: torch.Tensor) -> torch.Tensor:
        """`(points, sets)`."""
        parts = F.normalize(points @ self._whitening).split(max(1, CELLS_AT_A_TIME // len(self._centres)))
        cosines = (F.linear(part, self._centres).unflatten(1, self._shares.shape) for part in parts)
        return torch.cat([self._shares.add(each, alpha=SHARPNESS).logsumexp(2) for each in cosines])
