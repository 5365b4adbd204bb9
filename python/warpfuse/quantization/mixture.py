"""A mixture of experts in NumPy, one expert at a time, as engine/model/spec.h specifies it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpfuse import _native
from warpfuse.quantization.tensors import Floats, HalfType, read_stacked

Rows = NDArray[np.intp]
Norm = tuple[list[float], float]  # RMS: its gains, of which none is no norm, and its epsilon

BATCH_ROWS = 4096  # enough for BLAS to run at full speed
_CLAMPED_SWIGLU_SLOPE = 1.702


@dataclass(frozen=True, kw_only=True)
class MixtureRule:
    chosen: int
    renormalizes: bool
    expert_scales: list[float]
    router_bias: list[float]
    is_gelu: bool
    swiglu_limit: float
    router_norm: Norm
    input_norm: Norm
    shared_input_norm: Norm
    routed_norm: Norm
    shared_norm: Norm
    post_norm: Norm
    residual_scale: float


@dataclass(frozen=True)
class Expert:
    rule: MixtureRule
    gate_up: Floats  # [2 * units, width]
    down: Floats  # [width, units]
    gate_up_bias: Floats | float = 0
    down_bias: Floats | float = 0

    @classmethod
    def read(cls, spec: _native.ExpertSpec, rule: MixtureRule, half: HalfType) -> "Expert":
        parts = [spec.matrices[:2], spec.matrices[2:], spec.biases[:2], spec.biases[2:]]
        gate_up, down, *biases = (read_stacked(part, half) for part in parts if part)
        return cls(rule, gate_up, down, *(bias.ravel() for bias in biases))

    def hidden_units(self, inputs: Floats) -> Floats:
        gate, up = np.hsplit(inputs @ self.gate_up.T + self.gate_up_bias, 2)
        if limit := self.rule.swiglu_limit:
            gate, up = np.minimum(gate, limit), up.clip(-limit, limit) + 1
            argument = _CLAMPED_SWIGLU_SLOPE * gate
        elif self.rule.is_gelu:  # its tanh form, which is near enough to the other
            argument = 1.5957691 * gate * (1 + 0.044715 * gate * gate)
        else:
            argument = gate
        units: Floats = gate * _sigmoid(argument) * up
        return units


class Branch:
    """The experts that read one norm of a stream, and the sum of their results so far."""

    def __init__(self, inputs: Floats, choices: Rows, weights: Floats) -> None:
        """`choices` and their `weights` are [rows, chosen]."""
        self.inputs = inputs
        self.weights = weights
        self._choices = choices
        self.total = np.zeros_like(inputs)

    def batches_of(self, index: int) -> list[tuple[Rows, Floats]]:
        """The rows that chose an expert, and its weights for them as a column."""
        rows, ranks = np.nonzero(self._choices == index)
        weights = self.weights[rows, ranks, None]
        parts = (slice(first, first + BATCH_ROWS) for first in range(0, len(rows), BATCH_ROWS))
        return [(rows[part], weights[part]) for part in parts]

    def add(self, index: int, expert: Expert) -> None:
        for rows, weights in self.batches_of(index):
            units = expert.hidden_units(self.inputs[rows])
            self.total[rows] += weights * (units @ expert.down.T + expert.down_bias)


class MixturePass:
    """Takes a stream through a mixture: add each expert to its branch, and then finish."""

    def __init__(self, spec: _native.MixtureSpec, stream: Floats, half: HalfType) -> None:
        self.rule = rule = MixtureRule(**spec.rule())
        self.stream = stream
        logits = _normed(stream, rule.router_norm) @ read_stacked(spec.router, half).T
        logits, shared_logits = np.hsplit(logits, [len(spec.experts)])
        self.routed = Branch(_normed(stream, rule.input_norm), *_route(logits, rule))
        self.shared = None
        if spec.shared:
            gate = _sigmoid(shared_logits) if shared_logits.size else np.ones_like(stream[:, :1])
            inputs = _normed(stream, rule.shared_input_norm)
            self.shared = Branch(inputs, np.zeros(gate.shape, np.intp), gate)

    def finish(self) -> None:
        """Adds the result to the stream. No family has both a shared gate and a shared norm."""
        total = _normed(self.routed.total, self.rule.routed_norm)
        if self.shared:
            total += _normed(self.shared.total, self.rule.shared_norm)
        self.stream += _normed(total, self.rule.post_norm)
        self.stream *= self.rule.residual_scale


def _route(logits: Floats, rule: MixtureRule) -> tuple[Rows, Floats]:
    logits = logits + np.array(rule.router_bias or 0, np.float32)
    choices = np.argsort(-logits, axis=1, kind="stable")[:, : rule.chosen].copy()
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights = np.take_along_axis(odds, choices, axis=1)
    weights /= (weights if rule.renormalizes else odds).sum(axis=1, keepdims=True)
    if rule.expert_scales:
        weights *= np.array(rule.expert_scales, np.float32)[choices]
    return choices, weights


def _normed(rows: Floats, norm: Norm) -> Floats:
    gains, epsilon = norm
    if not gains:
        return rows
    normed: Floats = rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + epsilon)
    normed *= np.array(gains, np.float32)
    return normed


def _sigmoid(values: Floats) -> Floats:
    result: Floats = (1 + np.tanh(values / 2)) / 2  # which cannot overflow
    return result
