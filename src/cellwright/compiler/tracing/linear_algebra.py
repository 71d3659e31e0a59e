"""Solves, inverses, determinants and Cholesky factors of small matrices, unrolled into plain operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cellwright import internals
from cellwright.compiler.tracing.blockers import unsupported

MAX_SIZE = 16


def require(holds: Tensor, otherwise: str) -> None:
    """Within a trace, this becomes a check in the kernel."""
    internals.assert_operator(holds.all(), otherwise)


def _numbers(matrix: Tensor) -> Tensor:
    if matrix.shape[-1] > MAX_SIZE:
        raise unsupported(f"a matrix beyond {MAX_SIZE} by {MAX_SIZE}")
    return torch.arange(matrix.shape[-1], device=matrix.device)


def _unused(like: Tensor, dims: int) -> Tensor:
    """In place of pivots and error codes."""
    return torch.zeros(like.shape[:-dims], dtype=torch.int32, device=like.device)


def _eliminate(matrix: Tensor, right: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """Gauss-Jordan with partial pivoting: the solution, and factors whose product is the determinant."""
    size, rows, factors = matrix.shape[-1], _numbers(matrix)[:, None], []
    if right is not None:
        batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
        matrix = torch.cat([matrix.expand(*batch, -1, -1), right.expand(*batch, -1, -1)], -1)
    for k in range(size):
        sizes = matrix[..., :1].detach().abs().masked_fill(rows < k, -1)
        chosen = rows == sizes.argmax(-2, keepdim=True)
        pivot_row = torch.where(chosen, matrix, 0).sum(-2, keepdim=True)
        pivot = pivot_row[..., :1]
        require(pivot != 0, "a matrix is singular")
        factors.append(torch.where(chosen[..., k : k + 1, :], pivot, -pivot)[..., 0, 0])
        if matrix.shape[-1] > 1:  # each turn finishes the first column, and drops it
            swapped, scaled = (
                torch.where(chosen, matrix[..., k : k + 1, :], matrix),
                pivot_row[..., 1:] / pivot,
            )
            matrix = torch.where(rows == k, scaled, swapped[..., 1:] - swapped[..., :1] * scaled)
    return matrix, factors


def _inverse(matrix: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return _eliminate(matrix, identity)[0], _unused(matrix, 2)


def _solve(
    matrix: Tensor, right: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    if right.dim() == 1 or right.shape == matrix.shape[:-1]:
        solution = _eliminate(matrix, right[..., None])[0][..., 0]
    else:
        solution = _eliminate(matrix, right)[0] if left else _eliminate(matrix.mT, right.mT)[0].mT
    return solution, torch.zeros_like(matrix), _unused(matrix, 1), _unused(matrix, 2)


def _determinant(matrix: Tensor) -> tuple[Tensor, ...]:
    factors = torch.stack(_eliminate(matrix, None)[1], -1)
    return factors.prod(-1), torch.zeros_like(matrix), _unused(matrix, 1)


def _log_determinant(matrix: Tensor) -> tuple[Tensor, ...]:
    factors = torch.stack(_eliminate(matrix, None)[1], -1)
    return factors.sign().prod(-1), factors.abs().log().sum(-1), torch.zeros_like(matrix), _unused(matrix, 1)


def _cholesky(matrix: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rows = _numbers(matrix)[:, None]
    # As in PyTorch, only one triangle is read, but the gradient is symmetric.
    mean = (matrix + matrix.mT) / 2
    read = torch.where((rows <= rows.T) if upper else (rows >= rows.T), matrix, matrix.mT)
    rest, columns = read.detach() + (mean - mean.detach()), []
    for k in range(len(rows)):
        require(rest[..., k, k] > 0, "a matrix is not positive definite")
        columns.append(
            torch.where(rows >= k, rest[..., k : k + 1] / rest[..., k : k + 1, k : k + 1].sqrt(), 0)
        )
        rest = rest - columns[-1] * columns[-1].mT
    factor = torch.cat(columns, -1)
    return factor.mT if upper else factor, _unused(matrix, 2)


def _solve_triangular(
    matrix: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(matrix.mT, right.mT, not upper, True, unitriangular).mT
    rows = _numbers(matrix)[:, None]
    for k in reversed(range(len(rows))) if upper else range(len(rows)):
        row, column = right[..., k : k + 1, :], matrix[..., k : k + 1]
        row = row if unitriangular else row / column[..., k : k + 1, :]
        right = torch.where(
            rows == k, row, right - torch.where(rows < k if upper else rows > k, column, 0) * row
        )
    return right


def _cholesky_solve(right: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    # PyTorch reads one triangle of the factor, but its gradient is that of the whole product.
    triangle = factor.triu() if upper else factor.tril()
    whole = triangle.detach() + (factor - factor.detach())
    return _eliminate(whole.mT @ whole if upper else whole @ whole.mT, right)[0]


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
}
