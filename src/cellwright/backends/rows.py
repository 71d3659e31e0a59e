"""The layout that every kernel needs of the caller's tensors."""

from torch import Tensor


def dense_rows(tensor: Tensor) -> Tensor:
    """With a dense last axis. Broadcast leading axes, as `sum().backward()` sends, are not written out."""
    if tensor.is_neg() or not tensor.data_ptr():  # its memory does not hold its values
        tensor = tensor.clone()
    if tensor.stride(-1) == 1:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return distinct.contiguous().expand(tensor.shape)
