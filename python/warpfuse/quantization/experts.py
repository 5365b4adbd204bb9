"""Quantises a mixture's experts, one at a time.

Calibration may give an expert few rows, or none. So the statistics of its own rows are shrunk
towards those that it would have if every row chose it, which count as a fixed number of rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from warpfuse import _native
from warpfuse.quantization.gptq import Int4Matrix
from warpfuse.quantization.mixture import Branch, Expert, MixturePass
from warpfuse.quantization.solver import Solver, column_balance
from warpfuse.quantization.statistics import InputStatistics, row_weights
from warpfuse.quantization.tensors import Floats, read_stacked

_PRIOR_ROWS_PER_INPUT = 1.0
_SAMPLE_ROWS = 1024  # of all rows, which stand for them among an expert's hidden units


@dataclass(frozen=True)
class QuantizedExpert:
    spec: _native.ExpertSpec
    index: int | None  # None for the shared expert
    matrices: list[Int4Matrix]  # gate, up and down
    biases: list[Floats]


def quantize_mixture(
    spec: _native.MixtureSpec, original: Floats, quantized: Floats, solver: Solver
) -> Iterator[QuantizedExpert]:
    """Advances both streams, once its last expert has been taken."""
    exact, rounded = (MixturePass(spec, stream, solver.half) for stream in (original, quantized))
    branches = [(spec.experts, exact.routed, rounded.routed)]
    if spec.shared and exact.shared and rounded.shared:
        branches.append(([spec.shared], exact.shared, rounded.shared))
    for experts, exact_branch, branch in branches:
        is_routed = branch is rounded.routed
        calibrator = _BranchCalibrator(branch, quantized, solver, is_routed)
        for index, expert_spec in enumerate(experts):
            expert = Expert.read(expert_spec, exact.rule, solver.half)
            exact_branch.add(index, expert)
            matrices = calibrator.quantize(index, expert)
            biases = [read_stacked([bias], solver.half).ravel() for bias in expert_spec.biases]
            yield QuantizedExpert(expert_spec, index if is_routed else None, matrices, biases)
    exact.finish()
    rounded.finish()


class _BranchCalibrator:
    def __init__(self, branch: Branch, stream: Floats, solver: Solver, is_routed: bool) -> None:
        self._branch = branch
        self._solver = solver
        self._is_routed = is_routed
        # A row's error reaches the stream times its expert's weight. A usual row counts as 1.
        self._importance = row_weights(stream)
        self._typical_weight = math.sqrt(np.square(branch.weights).mean()) or 1
        self._all_inputs = InputStatistics(stream.shape[1])
        self._all_inputs.add(branch.inputs * self._importance)
        self._sample = np.random.default_rng(0).permutation(len(stream))[:_SAMPLE_ROWS]

    def quantize(self, index: int, expert: Expert) -> list[Int4Matrix]:
        """Also adds the quantised expert to the branch."""
        first_hessian, last_hessian = self._hessians(index, expert)
        width, units = expert.down.shape
        balance = np.ones(units, np.float32)
        if not expert.rule.swiglu_limit and not np.any(expert.gate_up_bias):
            balance = column_balance(expert.down, last_hessian.diagonal())
        divisors = np.concatenate([np.ones_like(balance), balance])[:, None]

        solver = self._solver
        if self._is_routed:  # transformers and vLLM take one group size for them, and no zeros
            solver = solver.symmetric_for(width, units)
        first = solver.solve(expert.gate_up / divisors, first_hessian)
        last = solver.solve(expert.down, last_hessian, balance)
        self._branch.add(index, replace(expert, gate_up=first.weights(), down=last.weights()))
        return [first.slice_rows(slice(units)), first.slice_rows(slice(units, None)), last]

    def _hessians(self, index: int, expert: Expert) -> tuple[Floats, Floats]:
        width, units = expert.down.shape
        first, last = InputStatistics(width), InputStatistics(units)
        for rows, weights in self._branch.batches_of(index):
            inputs = self._branch.inputs[rows]
            importance = self._importance[rows] * weights / self._typical_weight
            first.add(inputs * importance)
            last.add(expert.hidden_units(inputs) * importance)
        all_units = InputStatistics(units)
        sample = self._branch.inputs[self._sample]
        all_units.add(expert.hidden_units(sample) * self._importance[self._sample])
        first.add_prior(self._all_inputs, _PRIOR_ROWS_PER_INPUT * width)
        last.add_prior(all_units, _PRIOR_ROWS_PER_INPUT * units)
        return first.hessian(), last.hessian()
