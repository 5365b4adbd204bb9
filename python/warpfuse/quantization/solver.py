"""What surrounds GPTQ for each matrix: the choice of its grid, and its columns' balance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from warpfuse.quantization import gptq
from warpfuse.quantization.settings import GROUP_SIZES
from warpfuse.quantization.tensors import Floats, HalfType

_LARGEST_BALANCE = 16.0


@dataclass(frozen=True)
class Solver:
    group_size: int  # where it divides a matrix's width
    half: HalfType
    threads: int
    symmetric: bool = False

    def symmetric_for(self, *widths: int) -> "Solver":
        """With one group size for all of them."""
        return replace(self, group_size=self._group_size(math.gcd(*widths)), symmetric=True)

    def solve(
        self, weights: Floats, hessian: Floats, balance: Floats | None = None
    ) -> gptq.Int4Matrix:
        """Changes `hessian`, which is too large to copy for nothing."""
        if balance is not None:
            weights = weights * balance
            hessian /= balance
            hessian /= balance[:, None]
        size = self.group_size if self.symmetric else self._group_size(len(hessian))
        return gptq.solve(weights, hessian, size, self.half, self.threads, self.symmetric)

    def _group_size(self, inputs: int) -> int:
        """A smaller group is preferred to a short last one, which transformers does not load."""
        fitting = (size for size in GROUP_SIZES if self.group_size % size == inputs % size == 0)
        return max(fitting, default=self.group_size)


def column_balance(weights: Floats, energies: Floats) -> Floats:
    """Factors for a matrix's columns, which the producers of its inputs divide out again.

    Columns of large weights shrink, so that they do not coarsen their groups' grids, and those with
    large inputs grow, so that they are rounded more finely.
    """
    squares = np.square(weights) + 1e-20
    sizes = (squares / squares.mean(axis=1, keepdims=True)).mean(axis=0)
    factors = energies**0.125 / sizes**0.25
    balance: Floats = (factors / np.median(factors)).clip(1 / _LARGEST_BALANCE, _LARGEST_BALANCE)
    return balance
