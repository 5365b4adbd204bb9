"""Stand-ins for nn.Linear and nn.Embedding. Tied ones share a matrix."""

import torch
from torch import nn

from warpfuse._arguments import wrong_type
from warpfuse.torch._matrix import OUTLIERS, QuantizedMatrix
from warpfuse.torch._read_only import ReadOnlyTensor


class QuantizedLinear(nn.Module):
    """INT8 weights with their outlier channels in full precision. Inputs are not quantised."""

    def __init__(self, matrix: QuantizedMatrix, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(matrix, QuantizedMatrix):
            wrong_type("matrix", "a QuantizedMatrix (or use QuantizedLinear.from_linear)", matrix)
        self.out_features, self.in_features = matrix.shape
        self.matrix = matrix
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, outliers: float = OUTLIERS) -> "QuantizedLinear":
        return cls(QuantizedMatrix(linear.weight, outliers=outliers), linear.bias)

    @property
    def weight(self) -> torch.Tensor:
        return _weight_of(self.matrix)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.matrix(input, self.bias)


class QuantizedEmbedding(nn.Module):
    """Looks rows up in the matrix of the output projection that it is tied to."""

    def __init__(self, matrix: QuantizedMatrix, padding_idx: int | None = None) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = matrix.shape
        self.padding_idx = padding_idx
        self.matrix = matrix

    @property
    def weight(self) -> torch.Tensor:
        return _weight_of(self.matrix)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.matrix.dequantize(input)


def _weight_of(matrix: QuantizedMatrix) -> torch.Tensor:
    return ReadOnlyTensor(matrix.shape, matrix.outlier_weights, matrix.dequantize)
