"""Following torch.autocast, as PyTorch's own products do."""

import torch


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    device = "cuda" if tensor.is_cuda else "cpu"
    if tensor.is_floating_point() and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
