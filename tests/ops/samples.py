"""Seeded synthetic trees and scores."""

import math

import numpy as np
import pytest
import torch

from hrnfast import Taxonomy

KINDS = ("hrn", "flat", "conditional")
every_kind = pytest.mark.parametrize("kind", KINDS)


def random_parents(rng, size):
    """Bushy, stringy or dominated by a few wide families, with ids in any order."""
    shape = rng.choice([0.15, 1, 6])
    parents = np.array([math.floor((node + 1) * rng.random() ** shape) - 1 for node in range(size)])
    ids = rng.permutation(size)
    shuffled = np.empty(size, np.int64)
    shuffled[ids] = np.append(ids, -1)[parents]
    return shuffled


def random_tree(seed, size=None, for_loss=False):
    """Odd seeds have classes that are inner nodes, leave leaves out, and (but for a loss) repeat."""
    rng = np.random.default_rng(seed)
    size = size or int(rng.integers(1, 12 if seed % 3 == 0 else 150))
    tax = Taxonomy.from_parents(random_parents(rng, size))
    if seed % 2:
        return tax.with_classes(rng.choice(size, rng.integers(1, size + 1), replace=not for_loss).tolist())
    return tax.with_classes(tax.leaves.tolist()) if for_loss else tax


def random_scores(tax, kind, rows, seed=0, removed=0.0, scale=2.0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    shape = rows, len(tax.classes) if kind == "flat" else len(tax)
    scores = scale * torch.randn(shape, generator=generator, dtype=torch.float64)
    return scores.masked_fill(torch.rand(shape, generator=generator) < removed, -math.inf).to(dtype)


def close(actual, expected, tolerance=None):
    tolerance = tolerance or (1e-10 if actual.dtype == torch.float64 else 1e-5)
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def gradient(output, scores, upstream=None):
    upstream = torch.ones_like(output) if upstream is None else upstream.to(output)
    return torch.autograd.grad(output, scores, upstream)[0]
