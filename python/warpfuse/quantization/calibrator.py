"""Takes the calibration rows through the model, quantising one sublayer at a time.

A sublayer is attention, a recurrence, an MLP or the gate of a per-layer input. Its first matrix
reads the residual stream, and its last one adds to it. Two streams are kept: the original model's
and the quantised one's. A sublayer with a shared cache reads the original's cache in both.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from warpfuse import _native
from warpfuse.quantization import gptq
from warpfuse.quantization.experts import QuantizedExpert, quantize_mixture
from warpfuse.quantization.mixture import BATCH_ROWS
from warpfuse.quantization.solver import Solver, column_balance
from warpfuse.quantization.statistics import InputStatistics, damped_energies, row_weights
from warpfuse.quantization.tensors import Floats, read_stacked, rounded

_CORRECTION = 0.6  # the share that a last matrix undoes of the drift that it can predict
_GAIN_DAMPING = 0.1


@dataclass(frozen=True)
class QuantizedSublayer:
    """By their names in the source."""

    matrices: dict[str, gptq.Int4Matrix]
    floats: dict[str, Floats]  # the gains, biases and unquantised matrices that changed


class Calibrator:
    def __init__(
        self, model: _native.SourceModel, sequences: list[list[int]], solver: Solver
    ) -> None:
        self._model = model
        self._solver = solver
        self._half = solver.half
        self._length = len(sequences[0])
        streams = np.empty((len(sequences), self._length, model.hidden_size), np.float32)
        for tokens, stream in zip(sequences, streams, strict=True):
            model.embed(tokens, stream)
        self._original = streams.reshape(-1, model.hidden_size)
        self._quantized = self._original.copy()
        self._tokens = [token for sequence in sequences for token in sequence]
        self._sublayers = {
            index: spec
            for index, spec in enumerate(model.sublayers)
            if isinstance(spec, _native.SublayerSpec)
        }
        self._cache_streams: dict[int, Floats] = {}  # ahead of each sublayer whose cache is shared

    def quantize_mixture(self, spec: _native.MixtureSpec) -> Iterator[QuantizedExpert]:
        return quantize_mixture(spec, self._original, self._quantized, self._solver)

    def quantize(self, index: int) -> QuantizedSublayer:
        """Sublayers must come in their order, with the mixtures among them."""
        spec = self._sublayers[index]
        if any(each.cache_of == index for each in self._sublayers.values()):
            self._cache_streams[index] = self._original.copy()
        first = read_stacked(spec.first.matrices + spec.first.kept, self._half)
        last = read_stacked(spec.last.matrices, self._half)
        hessian, last_energies = self._advance_original(index, first, last)
        rows = sum(matrix.shape[0] for matrix in spec.first.matrices)
        first, kept = first[:rows], first[rows:]
        first_balance = self._storable(spec.first, _balance(spec.first, first, hessian.diagonal()))
        last_balance = _balance(spec.last, last, last_energies)

        # The rows that produce the last matrix's inputs take the other side of its balance.
        divisors = _row_divisors(spec, last_balance)
        first_codes = self._solver.solve(first / divisors, hessian, first_balance)
        kept = rounded(kept * first_balance, self._half)
        first = np.concatenate([first_codes.weights() * divisors, kept]) / first_balance

        last, hessian = self._correct_drift(index, first, last)
        last_codes = self._solver.solve(last, hessian, last_balance)
        sublayer = self._load(index, first, last_codes.weights() / last_balance)
        self._run(index, sublayer, slice(None), self._quantized)

        return QuantizedSublayer(
            matrices=_split(spec.first, first_codes) | _split(spec.last, last_codes),
            floats={name: kept[place] for name, place in _places(spec.first.kept)}
            | self._divide(spec.first, first_balance)
            | self._divide(spec.last, last_balance),
        )

    def _advance_original(self, index: int, first: Floats, last: Floats) -> tuple[Floats, Floats]:
        """Gives the first matrix's Hessian, and the diagonal of the last one's."""
        sublayer = self._load(index, first, last)
        statistics = InputStatistics(first.shape[1])
        energies = np.zeros(last.shape[1], np.float32)
        for batch in self._batches():
            stream = self._original[batch]
            normed, inner = np.empty_like(stream), _rows_for(last, len(stream))
            self._run(index, sublayer, batch, stream, first_inputs=normed, last_inputs=inner)
            statistics.add(normed)
            inner *= row_weights(inner @ last.T if self._sublayers[index].branch_gains else stream)
            energies += np.einsum("ri,ri->i", inner, inner)
        return statistics.hessian(), damped_energies(energies)

    def _correct_drift(self, index: int, first: Floats, last: Floats) -> tuple[Floats, Floats]:
        """Gives a last matrix that steers the quantised stream back, and its Hessian."""
        gains = np.array(self._sublayers[index].branch_gains, np.float32)
        sublayer = self._load(index, first, last)
        statistics = InputStatistics(last.shape[1], len(last))
        for batch in self._batches():
            goal, stream = self._original[batch], self._quantized[batch].copy()
            inner = _rows_for(last, len(stream))
            self._run(index, sublayer, batch, stream, last_inputs=inner)
            if gains.size:  # a post-norm divides by the size of the matrix's own outputs
                weights, drift = row_weights(inner @ last.T), (goal - stream) * _inverse(gains)
            else:
                weights = row_weights(goal)
                drift = (goal - stream) * weights
            inner *= weights
            statistics.add(inner, drift)
        return last + _CORRECTION * statistics.regression(), statistics.hessian()

    def _storable(self, linear: _native.LinearSpec, balance: Floats) -> Floats:
        """The nearest balance that a gain of 1 + w can undo, since w is coarse near -1."""
        for tensor in linear.producers:
            if tensor.offset:
                gain = self._values(tensor)
                held = rounded(gain / balance - tensor.offset, self._half) + tensor.offset
                balance = np.divide(gain, held, out=np.ones_like(gain), where=gain * held > 0)
        return balance

    def _divide(self, linear: _native.LinearSpec, balance: Floats) -> dict[str, Floats]:
        vectors = (tensor for tensor in linear.producers if len(tensor.shape) == 1)
        return {each.name: self._values(each) / balance - each.offset for each in vectors}

    def _values(self, vector: _native.NamedTensor) -> Floats:
        return read_stacked([vector], self._half).ravel() + vector.offset

    def _run(
        self, index: int, sublayer: _native.Sublayer, batch: slice, stream: Floats, **inputs: Floats
    ) -> None:
        source = self._sublayers[index].cache_of
        cache_stream = None if source is None else self._cache_streams[source][batch]
        sublayer.run(stream, self._tokens[batch], cache_stream, **inputs)

    def _load(self, index: int, first: Floats, last: Floats) -> _native.Sublayer:
        return _native.Sublayer(self._model, index, first, last, self._length, self._solver.threads)

    def _batches(self) -> Iterator[slice]:
        rows = BATCH_ROWS // self._length * self._length
        return (slice(first, first + rows) for first in range(0, len(self._original), rows))


def _balance(linear: _native.LinearSpec, weights: Floats, energies: Floats) -> Floats:
    return column_balance(weights, energies) if linear.producers else np.ones_like(energies)


def _inverse(gains: Floats) -> Floats:
    """Damped, since an output with a small gain would have to grow until it upset the norm."""
    squares = np.square(gains)
    inverse: Floats = gains / (squares + _GAIN_DAMPING * squares.mean() + 1e-20)
    return inverse


def _row_divisors(spec: _native.SublayerSpec, last_balance: Floats) -> Floats:
    """[the first matrix's outputs, 1]"""
    divisors = np.ones((sum(matrix.shape[0] for matrix in spec.first.matrices), 1), np.float32)
    if spec.last.producers:  # the up projection, which comes last even where the gate is fused in
        divisors[-len(last_balance) :, 0] = last_balance
    return divisors


def _rows_for(matrix: Floats, count: int) -> Floats:
    return np.empty((count, matrix.shape[1]), np.float32)


def _split(linear: _native.LinearSpec, stacked: gptq.Int4Matrix) -> dict[str, gptq.Int4Matrix]:
    return {name: stacked.slice_rows(place) for name, place in _places(linear.matrices)}


def _places(matrices: list[_native.NamedTensor]) -> Iterator[tuple[str, slice]]:
    """The rows of each in their stack."""
    end = 0
    for matrix in matrices:
        start, end = end, end + matrix.shape[0]
        yield matrix.name, slice(start, end)
