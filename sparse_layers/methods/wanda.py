"""Wanda (Sun et al., arXiv 2306.11695): score a weight by its magnitude times its input's norm."""

from __future__ import annotations

import paddle

from ..patterns.unstructured import TopK, Unstructured
from .problem import Problem, Solution, masked


def wanda(problem: Problem) -> Solution:
    """Return Wanda's mask for one layer, and the masked weight. Kept values do not change."""
    energies = problem.energies()
    # The small term ranks the weights of dead inputs among themselves.
    scores = problem.weight.abs() * (energies + 1e-12 * energies.mean()).sqrt()
    if isinstance(problem.pattern, (Unstructured, TopK)):
        # The paper ranks within each output row. Scaling each row's threshold to 1 does the same.
        density = float(problem.mask(scores).astype("float32").mean())
        columns = scores.shape[2]
        rank = min(columns, columns - round(density * columns) + 1)
        threshold = paddle.kthvalue(scores, rank, axis=2, keepdim=True)[0]
        scores = scores / (threshold + 1e-12 * scores.max()).clip(min=1e-30)
    mask = problem.mask(scores)
    return Solution(mask, masked(problem.weight, mask))
