"""What the calibration rows tell about a matrix's inputs."""

import numpy as np

from warpfuse.errors import ModelError
from warpfuse.quantization.tensors import Floats

# Both multiply the median input's energy, since a few inputs dwarf the mean. Heavy damping costs a
# little on the calibration text, and gains more on text that is unlike it.
_DAMPING = 0.3
_RIDGE = 0.5
# The fewer rows there are for each input, the more of a fit is chance.
_RIDGE_PER_INPUT_PER_ROW = 5
_ROUNDING_MARGIN = 1e-4  # of an input's own energy: keeps sums in FP32 positive definite


class InputStatistics:
    """XᵀX of the rows that were added, and XᵀY for outputs Y that should follow from them."""

    def __init__(self, inputs: int, outputs: int = 0) -> None:
        self._products = np.zeros((inputs, inputs), np.float32)
        self._cross_products = np.zeros((inputs, outputs), np.float32)
        self._rows = 0

    def add(self, inputs: Floats, outputs: Floats | None = None) -> None:
        self._products += inputs.T @ inputs
        if outputs is not None:
            self._cross_products += inputs.T @ outputs
        self._rows += len(inputs)

    def add_prior(self, other: "InputStatistics", rows: float) -> None:
        """As if so many rows were added that are like those of `other`."""
        self._products += other._products * (rows / other._rows)

    def hessian(self) -> Floats:
        """Positive definite, and in units of the median input's energy."""
        return self._damped(_DAMPING)

    def regression(self) -> Floats:
        """[outputs, inputs]: the matrix that best gives the outputs, by ridge regression."""
        ridge = _RIDGE + _RIDGE_PER_INPUT_PER_ROW * len(self._products) / self._rows
        fit = np.linalg.solve(self._damped(ridge), self._cross_products)
        return fit.T / _typical(self._products.diagonal())

    def _damped(self, damping: float) -> Floats:
        matrix = self._products / _typical(self._products.diagonal())
        np.fill_diagonal(matrix, matrix.diagonal() * (1 + _ROUNDING_MARGIN) + damping)
        return matrix


def damped_energies(energies: Floats) -> Floats:
    """The diagonal of the Hessian, from each input's sum of squares."""
    return energies / _typical(energies) + _DAMPING


def row_weights(residual: Floats) -> Floats:
    """[rows, 1]: what an error added to each row counts for, once a norm has divided by its size.

    Unweighted, the huge rows at the first position would take all the attention.
    """
    energies = np.square(residual).mean(axis=1, keepdims=True)
    weights: Floats = np.power(energies + 1e-12, -0.5, dtype=np.float32)
    return weights


def _typical(energies: Floats) -> float:
    if not np.isfinite(energies).all():
        raise ModelError("the model's activations are infinite or NaN; its weights are damaged")
    # The floor is for a pruned model, most of whose inputs may be zero.
    return max(float(np.median(energies)), 1e-4 * float(energies.mean())) or 1
