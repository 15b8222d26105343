"""Copies to the GPU that the host does not wait for."""

import numpy as np
import torch
from torch import Tensor


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """A plain copy waits for all queued work, and the GPU then idles while the next kernels are launched."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
