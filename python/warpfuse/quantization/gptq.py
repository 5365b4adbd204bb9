"""Chooses the 4-bit codes of one matrix, so that its outputs change least.

The cost of an error E in the weights is trace(E H Eᵀ), where the Hessian H is XᵀX of the inputs.
Arrays here are [inputs, outputs], so that a step on one input handles all outputs at once.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warpfuse.quantization.tensors import Floats, HalfType, rounded

_TOP_CODE = 15
_MIDDLE_CODE = 8
_SMALLEST_SCALE = 2.0**-24  # FP16's smallest value
_RANGE_FACTORS = (1.04, 1, 0.96, 0.92, 0.88, 0.84, 0.78, 0.7)  # of the range that a grid spans
_BLOCK = 64  # inputs between two matrix products
_SWEEPS = 2


@dataclass(frozen=True)
class Int4Matrix:
    """weight = (code - zero) * scale"""

    codes: NDArray[np.uint8]  # [outputs, inputs]
    zeros: NDArray[np.uint8]  # [outputs, groups]
    scales: Floats  # [outputs, groups], exact in the 16-bit type
    group_size: int  # the last group may be short
    symmetric: bool = False  # every zero is 8, and a scale may be negative

    def slice_rows(self, rows: slice) -> "Int4Matrix":
        return replace(
            self, codes=self.codes[rows], zeros=self.zeros[rows], scales=self.scales[rows]
        )

    def weights(self) -> Floats:
        group = np.arange(self.codes.shape[1]) // self.group_size
        levels = np.subtract(self.codes, self.zeros[:, group], dtype=np.float32, order="C")
        levels *= self.scales[:, group]
        return levels


def solve(
    weights: Floats,
    hessian: Floats,
    group_size: int,
    half: HalfType,
    threads: int,
    symmetric: bool = False,
) -> Int4Matrix:
    """`weights` is [outputs, inputs], and `hessian` is positive definite."""
    solver = _Solver(weights, hessian, group_size, half, symmetric)
    solver.round_in_order(threads)
    for _ in range(_SWEEPS):
        for group in range(len(solver.groups)):
            solver.improve(group)
    return solver.result()


class _Solver:
    def __init__(
        self, weights: Floats, hessian: Floats, group_size: int, half: HalfType, symmetric: bool
    ) -> None:
        self._weights = np.ascontiguousarray(weights.T)
        self._hessian = hessian
        self._group_size = group_size
        self._half = half
        self._symmetric = symmetric
        inputs, outputs = self._weights.shape
        self.groups = [slice(first, first + group_size) for first in range(0, inputs, group_size)]
        self._scales = np.empty((len(self.groups), outputs), np.float32)
        self._lowest = np.empty_like(self._scales)  # the level of code 0, which is -zero
        self._errors = np.empty_like(self._weights)  # a weight less its quantised value

    def round_in_order(self, threads: int) -> None:
        """GPTQ: each input, the largest first, makes up for the errors of those before it."""
        order = np.argsort(-self._hessian.diagonal(), kind="stable")
        feedback, costs = _factorize(self._hessian, order)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda group: self._choose_grid(group, costs), range(len(self.groups))))

        errors = np.empty_like(self._weights)  # in the order of their turns
        for first in range(0, len(order), _BLOCK):
            block = slice(first, first + _BLOCK)
            targets = self._weights[order[block]] + feedback[block, :first] @ errors[:first]
            for turn, target in enumerate(targets, first):
                target += feedback[turn, first:turn] @ errors[first:turn]
                index = order[turn]
                errors[turn] = self._weights[index] - self._snap(target, index // self._group_size)
        self._errors[order] = errors

    def improve(self, group: int) -> None:
        """Coordinate descent: gives a group its best scales, then each weight its best code."""
        rows = self.groups[group]
        weights, errors = self._weights[rows], self._errors[rows]
        within = self._hessian[rows, rows]
        gradient = self._hessian[rows] @ self._errors
        from_others = gradient - within @ errors

        levels, scales = self._levels(group), self._scales[group]
        curvature = np.maximum((levels * (within @ levels)).sum(axis=0), np.finfo(np.float32).tiny)
        best = scales + (levels * gradient).sum(axis=0) / curvature
        scales[:] = self._storable(best.clip(scales / 2, scales * 2))
        errors[:] = weights - levels * scales

        for row, weight in enumerate(weights):
            step = (from_others[row] + within[row] @ errors) / within[row, row]
            errors[row] = weight - self._snap(weight - errors[row] + step, group)

    def result(self) -> Int4Matrix:
        codes = np.empty(self._weights.shape, np.uint8)
        for group, rows in enumerate(self.groups):
            codes[rows] = self._levels(group) - self._lowest[group]
        zeros = (-self._lowest).astype(np.uint8)
        if self._symmetric:  # a grid with a zero of 7 is one with a zero of 8 and a negative scale
            mirrored = zeros != _MIDDLE_CODE
            for group, rows in enumerate(self.groups):
                codes[rows, mirrored[group]] ^= _TOP_CODE
            self._scales[mirrored] *= -1
            zeros[:] = _MIDDLE_CODE
        return Int4Matrix(codes.T, zeros.T, self._scales.T, self._group_size, self._symmetric)

    def _choose_grid(self, group: int, costs: Floats) -> None:
        """Tries several scales, each with the whole zero that centres the grid on the weights."""
        rows = self.groups[group]
        weights = self._weights[rows]
        low, high = weights.min(axis=0, initial=0), weights.max(axis=0, initial=0)
        zeros = (0, _TOP_CODE)
        if self._symmetric:  # the narrowest range with eight steps on one side of 0
            zeros = (_MIDDLE_CODE - 1, _MIDDLE_CODE)
            below = np.where(high > -low, *zeros).astype(np.float32)
            step = np.maximum(-low / below, high / (_TOP_CODE - below))
            low, high = -below * step, (_TOP_CODE - below) * step
        least = np.full_like(low, np.inf)
        for factor in _RANGE_FACTORS:
            scales = self._storable((high - low) * (factor / _TOP_CODE))
            lowest = np.rint(((low + high) / scales - _TOP_CODE) / 2).clip(-zeros[1], -zeros[0])
            exact = weights / scales
            misses = _nearest_level(exact, lowest) - exact
            loss = np.einsum("i,io,io->o", costs[rows], misses, misses) * scales**2
            np.copyto(self._scales[group], scales, where=loss <= least)
            np.copyto(self._lowest[group], lowest, where=loss <= least)
            least = np.minimum(least, loss)

    def _storable(self, scales: Floats) -> Floats:
        return rounded(np.maximum(scales, _SMALLEST_SCALE), self._half)

    def _snap(self, values: Floats, group: int) -> Floats:
        scales: Floats = self._scales[group]
        return _nearest_level(values / scales, self._lowest[group]) * scales

    def _levels(self, group: int) -> Floats:
        rows = self.groups[group]
        levels: Floats = np.rint((self._weights[rows] - self._errors[rows]) / self._scales[group])
        return levels


def _nearest_level(values: Floats, lowest: Floats) -> Floats:
    levels = np.rint(values)
    np.maximum(levels, lowest, out=levels)
    return np.minimum(levels, lowest + _TOP_CODE, out=levels)


def _factorize(hessian: Floats, order: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """H = Fᵀ D F in `order`, with F unit lower triangular, which spares GPTQ's usual inverse.

    F[i, j] is the share of turn j's error that turn i takes over. D, given by input, is the cost of
    a rounding error once the later turns have made up for it.
    """
    backwards = order[::-1]
    factor = np.linalg.cholesky(hessian[np.ix_(backwards, backwards)])[::-1, ::-1].T
    roots = factor.diagonal()
    costs = np.empty(len(order), np.float32)
    costs[order] = roots**2
    return np.divide(factor, roots[:, None], order="C"), costs
