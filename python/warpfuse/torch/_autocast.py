"""Following torch.autocast, as PyTorch's own products do."""

import torch


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and tensor.is_floating_point() and torch.is_autocast_enabled("cpu"):
        return tensor.to(torch.get_autocast_dtype("cpu"))
    return tensor
