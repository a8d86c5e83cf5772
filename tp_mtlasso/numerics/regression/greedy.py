"""Exact drops, additions and swaps of neurons, by the sweep operator of stepwise regression.

In this file a *sweep* is that pivoting operation on a matrix, not a pass over the model. Let
G = XᵀX and C = XᵀY. Sweeping [G C] on the kept features S, with O the others, turns it into

    ⎡ −G_SS⁻¹        G_SS⁻¹G_SO               B          ⎤     B = G_SS⁻¹C_S
    ⎣    ·      G_OO − G_OS G_SS⁻¹G_SO   C_O − G_OS B    ⎦

For any neuron, let M be its diagonal block and R its rows of the last column. *Moving* the neuron
(dropping it if it is kept, or adding it if it is dropped) changes the squared error by
−tr(RᵀM⁻¹R), and one more sweep updates the whole table.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.least_squares import LeastSquares
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.numerics.solvers.problem import submatrix
from tp_mtlasso.utils.linalg import STRIP_ROWS, cholesky_inverse


class Tableau:
    """The state of a stepwise regression: which neurons are kept, and what each move would cost.

    It holds one swept table for each least-squares term, and all terms keep the same neurons. The
    loss is the squared error, summed over the terms.
    """

    def __init__(self, tables: list[Tensor], is_kept: Tensor, neurons: Tensor) -> None:
        """Store tables that are already swept. Use `from_terms` to build a tableau.

        Args:
            tables: One swept P×(P + D) matrix for each term.
            is_kept: Whether the neuron at each position in the tables is kept.
            neurons: The caller's index for the neuron at each position.
        """
        self._tables = tables
        self._is_kept = is_kept
        self._neurons = neurons

    @classmethod
    def from_terms(cls, terms: Sequence[LeastSquares], width: int, support: Tensor) -> Tableau:
        """Build the tableau of `terms` over `width` neurons, of which `support` are kept."""
        is_kept = torch.zeros(width, dtype=torch.bool, device=support.device)
        neurons = is_kept.index_fill_(0, support, True).argsort(descending=True, stable=True)
        dtype = reduce(torch.promote_types, (term.gram.dtype for term in terms))
        tables = [_build_table(term, neurons, len(support)).to(dtype) for term in terms]
        return cls(tables, is_kept[neurons], neurons)

    @property
    def support(self) -> Tensor:
        """The indices of the kept neurons, in ascending order."""
        return self._neurons[self._is_kept].sort().values

    def explained(self, terms: Sequence[LeastSquares]) -> float:
        """Return the part of the targets' squared norm that the kept neurons explain.

        `terms` must be the terms from which the tableau was built.
        """
        total = 0.0
        for term, table in zip(terms, self._tables, strict=True):
            block = len(table) // len(self._is_kept)
            kept = self._is_kept.nonzero().flatten()
            weights = table[_neuron_rows(kept, block), len(table) :]
            total += float((weights * term.cross[_neuron_rows(self._neurons[kept], block)]).sum())
        return total

    def unexplained(self) -> float:
        """Return by how much the loss would fall if all dropped neurons were added back."""
        total = 0.0
        for table in self._tables:
            rows = _neuron_rows(
                (~self._is_kept).nonzero().flatten(), len(table) // len(self._is_kept)
            )
            factor = torch.linalg.cholesky(submatrix(table, rows))
            whitened = torch.linalg.solve_triangular(factor, table[rows, len(table) :], upper=False)
            total += float(whitened.square().sum())
        return total

    def resize(self, count: int) -> Tensor:
        """Greedily drop or add neurons, one at a time, until `count` are kept.

        Returns:
            The change in the loss at each move.
        """
        surplus = int(self._is_kept.sum()) - count
        return self._move(abs(surplus), self._is_kept if surplus > 0 else ~self._is_kept)[1]

    def eliminate(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """Drop the given kept neurons, always taking next the one that adds the least loss.

        Returns:
            The neurons in the order in which they were dropped, and the loss that each added.
        """
        moved, changes = self._move(len(neurons), torch.isin(self._neurons, neurons))
        return self._neurons[moved], changes

    def eliminate_all(self) -> tuple[Tensor, Tensor]:
        """Drop every neuron, always taking next the one that adds the least loss.

        All neurons must be kept beforehand, and the tableau cannot be used afterwards.

        Returns:
            The neurons in the order in which they were dropped, and the loss that each added.
        """
        stages = []
        while count := len(self._neurons):
            moved, changes = self._move(count if count < 64 else count // 3, self._is_kept)
            stages.append((self._neurons[moved], changes))
            # No dropped neuron comes back, so its rows can be discarded.
            remaining = self._is_kept.nonzero().flatten()
            self._tables = self._subtables(remaining)
            self._is_kept = self._is_kept[remaining]
            self._neurons = self._neurons[remaining]
        order, rises = zip(*stages, strict=True)
        return torch.cat(order), torch.cat(rises)

    def swap(self, rounds: int, min_gain: float = 0.0) -> None:
        """Exchange kept neurons for dropped ones to lower the loss, keeping their number the same.

        It stops after `rounds` attempts, or after an exchange that gains less than `min_gain`.
        """
        kept = int(self._is_kept.sum())
        count = min(max(kept // 8, 1), self._batch_size, len(self._is_kept) - kept, kept - 1)
        adding_first = True
        # After two large exchanges, further rounds find almost nothing.
        for _ in range(rounds if count < TUNING.sweep_batch_rows else min(rounds, 2)):
            if count < 1:
                return
            before = self._is_kept.clone()
            change = sum(
                float(self._move(count, self._is_kept ^ adding)[1].sum())
                for adding in (adding_first, not adding_first)
            )
            if change < 0 and not before.equal(self._is_kept):
                if -change < min_gain:
                    return
                continue
            # The exchange did not help. Undo it, and try the other order or half as many neurons.
            self._sweep((before & ~self._is_kept).nonzero().flatten())
            self._sweep((self._is_kept & ~before).nonzero().flatten())
            if not adding_first:
                count //= 2
            adding_first = not adding_first

    @property
    def _batch_size(self) -> int:
        """The number of neurons whose rows are swept together in one update of the tables."""
        block = max(len(table) for table in self._tables) // len(self._is_kept)
        return max(TUNING.sweep_batch_rows // block, 1)

    def _move(self, count: int, eligible: Tensor) -> tuple[Tensor, Tensor]:
        """Greedily drop or add `count` neurons, chosen from the boolean mask `eligible`.

        The eligible neurons must be either all kept (to drop them) or all dropped (to add them).

        Returns:
            The positions of the moved neurons in order, and the change in the loss at each move.
        """
        eligible = eligible.clone()
        moved, changes = [self._neurons[:0]], [self._tables[0].new_empty(0)]
        while count > 0:
            change = _loss_changes(self._tables, len(self._is_kept)).masked_fill_(
                ~eligible, torch.inf
            )
            batch = min(count, self._batch_size, len(self._is_kept) // 16)
            if batch > 1:
                # The next few moves almost certainly come from the currently best candidates.
                pool = change.topk(min(5 * batch // 2, int(eligible.sum())), largest=False).indices
                chosen, change = _pick_greedily(self._subtables(pool), len(pool), batch)
                chosen = pool[chosen]
            else:
                change, chosen = change.min(0, keepdim=True)
            self._sweep(chosen)
            eligible[chosen] = False
            moved.append(chosen)
            changes.append(change)
            count -= len(chosen)
        return torch.cat(moved), torch.cat(changes)

    def _subtables(self, pool: Tensor) -> list[Tensor]:
        """Return copies of the tables restricted to the neurons at the positions `pool`."""
        tables = []
        for table in self._tables:
            rows = _neuron_rows(pool, len(table) // len(self._is_kept))
            part = table[rows]
            tables.append(torch.cat([part[:, rows], part[:, len(table) :]], 1))
        return tables

    def _sweep(self, neurons: Tensor) -> None:
        """Toggle the neurons at the given positions between kept and dropped, updating the tables.

        The neurons must be either all kept or all dropped.
        """
        if not len(neurons):
            return
        sign = -1 if self._is_kept[neurons[0]] else 1
        for table in self._tables:
            rows = _neuron_rows(neurons, len(table) // len(self._is_kept))
            pivot_rows = table[rows]
            inverse = (
                torch.linalg.inv(pivot_rows[:, rows]) if len(rows) > 1 else 1 / pivot_rows[:, rows]
            )
            solved = inverse @ pivot_rows
            table.addmm_(pivot_rows[:, : len(table)].T, solved, alpha=-1)
            solved *= sign
            solved[:, rows] = -(inverse + inverse.T) / 2
            table[rows] = solved
            table[:, rows] = solved[:, : len(table)].T
        self._is_kept[neurons] = sign > 0


def _loss_changes(tables: list[Tensor], width: int) -> Tensor:
    """Return the change in the loss from dropping each kept neuron, or adding each dropped one."""
    parts = ((table[:, : len(table)], table[:, len(table) :]) for table in tables)
    return reduce(torch.add, (block_quadratics(*part, width) for part in parts)).neg_()


def _pick_greedily(tables: list[Tensor], width: int, count: int) -> tuple[Tensor, Tensor]:
    """Greedily pick the `count` neurons to drop or add that give the lowest loss, one at a time.

    This overwrites `tables`. No neuron moves twice, so plain Gaussian elimination can stand in for
    the full sweep operator.

    Returns:
        The neurons' positions in the order picked, and the change in the loss at each move.
    """
    moved = torch.zeros(width, dtype=torch.bool, device=tables[0].device)
    order, changes = [], []
    for _ in range(count):
        change, best = _loss_changes(tables, width).masked_fill_(moved, torch.inf).min(0)
        neuron = int(best)
        moved[neuron] = True
        for table in tables:
            block = len(table) // width
            neuron_rows = slice(neuron * block, (neuron + 1) * block)
            rows, column = table[neuron_rows], table[:, neuron_rows].contiguous()
            solved = (
                torch.linalg.solve(column[neuron_rows], rows)
                if block > 1
                else rows / column[neuron_rows]
            )
            # The rows of moved neurons are not updated, so that their blocks stay invertible.
            column.view(width, -1).masked_fill_(moved[:, None], 0)
            table.addmm_(column, solved, alpha=-1)
        order.append(best)
        changes.append(change)
    return torch.stack(order), torch.stack(changes)


def block_quadratics(square: Tensor, right: Tensor, width: int) -> Tensor:
    """Return tr(RᵀM⁻¹R) for each of `width` neurons, which own equal blocks of consecutive rows.

    M is the neuron's diagonal block of `square` (P×P), and R is its rows of `right` (P×D).
    """
    if len(square) == width:
        norms: Tensor = torch.linalg.vector_norm(right, dim=1)
        return norms.square() / square.diagonal()
    blocks = square.unflatten(0, (width, -1)).unflatten(2, (width, -1)).diagonal(dim1=0, dim2=2)
    right = right.unflatten(0, (width, -1))
    solved: Tensor = torch.linalg.solve(blocks.permute(2, 0, 1), right @ right.mT)
    return solved.diagonal(dim1=1, dim2=2).sum(1)


def _neuron_rows(neurons: Tensor, block: int) -> Tensor:
    """Return the row indices of `neurons`, when each neuron owns `block` consecutive rows."""
    if block == 1:
        return neurons
    return (neurons[:, None] * block + torch.arange(block, device=neurons.device)).flatten()


def _build_table(term: LeastSquares, order: Tensor, kept: int) -> Tensor:
    """Build a term's P×(P + D) table [XᵀX XᵀY], with the sweep operator applied to kept neurons.

    The neurons are arranged in `order`, and the first `kept` of them are the kept ones.
    """
    size = len(term.gram)
    rows = _neuron_rows(order, size // len(order))
    edge = kept * size // len(order)
    table = term.gram.new_empty(size, size + term.cross.shape[1])
    for strip_rows, part in zip(rows.split(STRIP_ROWS), table.split(STRIP_ROWS), strict=True):
        torch.gather(term.gram[strip_rows], 1, rows.expand(len(strip_rows), -1), out=part[:, :size])
    table[:, size:] = term.cross[rows]
    inverse, right = table[:edge, :edge], table[:edge, edge:]
    factor = torch.linalg.cholesky(inverse.T)
    # The Schur complement is computed from the Cholesky factor, because the rounding of an explicit
    # inverse could make it indefinite.
    right.copy_(torch.linalg.solve_triangular(factor, right, upper=False))
    table[edge:, edge:].addmm_(right[:, : size - edge].T, right, alpha=-1)
    right.copy_(torch.linalg.solve_triangular(factor.T, right, upper=True))
    table[edge:, :edge] = right[:, : size - edge].T
    cholesky_inverse(factor, out=inverse).neg_()
    return table
