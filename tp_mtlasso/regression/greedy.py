"""Exact drops, additions and swaps of neurons, by the sweep operator.

Sweeping the matrix [G C] on the kept features S, with O the others, turns it into

    ⎡ −G_SS⁻¹        G_SS⁻¹G_SO               B          ⎤     B = G_SS⁻¹C_S
    ⎣    ·      G_OO − G_OS G_SS⁻¹G_SO   C_O − G_OS B    ⎦

For any neuron, with M its diagonal block and R its rows of the last column, moving it in or out
changes the loss by −tr(RᵀM⁻¹R), and updates the whole by one more sweep.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from tp_mtlasso.regression.least_squares import LeastSquares
from tp_mtlasso.solvers.problem import submatrix
from tp_mtlasso.utils.linalg import STRIP, cholesky_inverse

_ROWS_AT_ONCE = 64  # swept together, so that the large matrix is passed over seldom


class Tableau:
    """The swept matrices of several terms with one support."""

    def __init__(self, tables: list[Tensor], inside: Tensor, neurons: Tensor) -> None:
        self._tables = tables
        self._inside = inside
        self._neurons = neurons  # the caller's number for each position

    @classmethod
    def swept(cls, terms: Sequence[LeastSquares], width: int, support: Tensor) -> Tableau:
        inside = torch.zeros(width, dtype=torch.bool, device=support.device)
        neurons = inside.index_fill_(0, support, True).argsort(descending=True, stable=True)
        dtype = reduce(torch.promote_types, (term.gram.dtype for term in terms))
        tables = [_swept(term, neurons, len(support)).to(dtype) for term in terms]
        return cls(tables, inside[neurons], neurons)

    @property
    def support(self) -> Tensor:
        return self._neurons[self._inside].sort().values

    def explained(self, terms: Sequence[LeastSquares]) -> float:
        """How much of the targets' energy the kept neurons account for, in the tableau's terms."""
        total = 0.0
        for term, table in zip(terms, self._tables, strict=True):
            block, inside = len(table) // len(self._inside), self._inside.nonzero().flatten()
            weights = table[_rows(inside, block), len(table) :]
            total += float((weights * term.cross[_rows(self._neurons[inside], block)]).sum())
        return total

    def unexplained(self) -> float:
        """By how much the loss would fall if all dropped neurons came back."""
        total = 0.0
        for table in self._tables:
            rows = _rows((~self._inside).nonzero().flatten(), len(table) // len(self._inside))
            factor = torch.linalg.cholesky(submatrix(table, rows))
            pull = torch.linalg.solve_triangular(factor, table[rows, len(table) :], upper=False)
            total += float(pull.square().sum())
        return total

    def resize(self, count: int) -> Tensor:
        """Drop or add the best neurons, one at a time, until `count` are kept.

        Returns the change in the loss at each move.
        """
        surplus = int(self._inside.sum()) - count
        return self._move(abs(surplus), self._inside if surplus > 0 else ~self._inside)[1]

    def eliminate(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """Drop `neurons`, the cheapest first. Returns them in that order, and what each cost."""
        moved, changes = self._move(len(neurons), torch.isin(self._neurons, neurons))
        return self._neurons[moved], changes

    def exhaust(self) -> tuple[Tensor, Tensor]:
        """The same for all neurons, which must all be kept. This uses the tableau up."""
        stages = []
        while count := len(self._neurons):
            moved, changes = self._move(count if count < 64 else count // 3, self._inside)
            stages.append((self._neurons[moved], changes))
            left = self._inside.nonzero().flatten()  # none returns, so their rows can go
            self._tables = self._within(left)
            self._inside, self._neurons = self._inside[left], self._neurons[left]
        order, rises = zip(*stages, strict=True)
        return torch.cat(order), torch.cat(rises)

    def swap(self, rounds: int, worthwhile: float = 0.0) -> None:
        """Exchange kept neurons for dropped ones while that lowers the loss by `worthwhile`."""
        kept = int(self._inside.sum())
        count = min(max(kept // 8, 1), self._batch, len(self._inside) - kept, kept - 1)
        adding_first = True
        # Two large exchanges leave next to nothing for further ones to find.
        for _ in range(rounds if count < _ROWS_AT_ONCE else min(rounds, 2)):
            if count < 1:
                return
            before = self._inside.clone()
            change = sum(
                float(self._move(count, self._inside ^ adding)[1].sum())
                for adding in (adding_first, not adding_first)
            )
            if change < 0 and not before.equal(self._inside):
                if -change < worthwhile:
                    return
                continue
            self._sweep((before & ~self._inside).nonzero().flatten())
            self._sweep((self._inside & ~before).nonzero().flatten())
            count, adding_first = count if adding_first else count // 2, not adding_first

    @property
    def _batch(self) -> int:
        block = max(len(table) for table in self._tables) // len(self._inside)
        return max(_ROWS_AT_ONCE // block, 1)

    def _move(self, count: int, eligible: Tensor) -> tuple[Tensor, Tensor]:
        """Move `count` of the eligible neurons, which are all inside or all outside, across."""
        eligible = eligible.clone()
        moved, changes = [self._neurons[:0]], [self._tables[0].new_empty(0)]
        while count > 0:
            change = _changes(self._tables, len(self._inside)).masked_fill_(~eligible, torch.inf)
            batch = min(count, self._batch, len(self._inside) // 16)
            if batch > 1:
                # The next few moves all but surely come from the best candidates now.
                pool = change.topk(min(5 * batch // 2, int(eligible.sum())), largest=False).indices
                chosen, change = _one_by_one(self._within(pool), len(pool), batch)
                chosen = pool[chosen]
            else:
                change, chosen = change.min(0, keepdim=True)
            self._sweep(chosen)
            eligible[chosen] = False
            moved.append(chosen)
            changes.append(change)
            count -= len(chosen)
        return torch.cat(moved), torch.cat(changes)

    def _within(self, pool: Tensor) -> list[Tensor]:
        tables = []
        for table in self._tables:
            rows = _rows(pool, len(table) // len(self._inside))
            part = table[rows]
            tables.append(torch.cat([part[:, rows], part[:, len(table) :]], 1))
        return tables

    def _sweep(self, neurons: Tensor) -> None:
        if not len(neurons):
            return
        sign = -1 if self._inside[neurons[0]] else 1
        for table in self._tables:
            rows = _rows(neurons, len(table) // len(self._inside))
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
        self._inside[neurons] = sign > 0


def _changes(tables: list[Tensor], width: int) -> Tensor:
    """By how much moving each neuron across would change the loss."""
    parts = ((table[:, : len(table)], table[:, len(table) :]) for table in tables)
    return reduce(torch.add, (block_quadratics(*part, width) for part in parts)).neg_()


def _one_by_one(tables: list[Tensor], width: int, count: int) -> tuple[Tensor, Tensor]:
    """The `count` best moves in turn, and what each changes. This uses `tables` up.

    No neuron moves twice, so plain elimination does for a sweep.
    """
    moved = torch.zeros(width, dtype=torch.bool, device=tables[0].device)
    order, changes = [], []
    for _ in range(count):
        change, best = _changes(tables, width).masked_fill_(moved, torch.inf).min(0)
        moved[neuron := int(best)] = True
        for table in tables:
            block = len(table) // width
            own = slice(neuron * block, (neuron + 1) * block)
            rows, column = table[own], table[:, own].contiguous()
            solved = torch.linalg.solve(column[own], rows) if block > 1 else rows / column[own]
            column.view(width, -1).masked_fill_(moved[:, None], 0)  # their rows stay invertible
            table.addmm_(column, solved, alpha=-1)
        order.append(best)
        changes.append(change)
    return torch.stack(order), torch.stack(changes)


def block_quadratics(square: Tensor, right: Tensor, width: int) -> Tensor:
    """tr(RᵀM⁻¹R) for each neuron, with M its diagonal block of `square` and R its rows."""
    if len(square) == width:
        norms: Tensor = torch.linalg.vector_norm(right, dim=1)
        return norms.square() / square.diagonal()
    blocks = square.unflatten(0, (width, -1)).unflatten(2, (width, -1)).diagonal(dim1=0, dim2=2)
    right = right.unflatten(0, (width, -1))
    solved: Tensor = torch.linalg.solve(blocks.permute(2, 0, 1), right @ right.mT)
    return solved.diagonal(dim1=1, dim2=2).sum(1)


def _rows(neurons: Tensor, block: int) -> Tensor:
    if block == 1:
        return neurons
    return (neurons[:, None] * block + torch.arange(block, device=neurons.device)).flatten()


def _swept(term: LeastSquares, order: Tensor, kept: int) -> Tensor:
    """[G C] with its neurons in `order`, swept on the first `kept` of them."""
    size = len(term.gram)
    rows, edge = _rows(order, size // len(order)), kept * size // len(order)
    table = term.gram.new_empty(size, size + term.cross.shape[1])
    for some, part in zip(rows.split(STRIP), table.split(STRIP), strict=True):
        torch.gather(term.gram[some], 1, rows.expand(len(some), -1), out=part[:, :size])
    table[:, size:] = term.cross[rows]
    inverse, right = table[:edge, :edge], table[:edge, edge:]
    factor = torch.linalg.cholesky(inverse.T)
    # By the factor, since the inverse's rounding could make the Schur complement indefinite.
    right.copy_(torch.linalg.solve_triangular(factor, right, upper=False))
    table[edge:, edge:].addmm_(right[:, : size - edge].T, right, alpha=-1)
    right.copy_(torch.linalg.solve_triangular(factor.T, right, upper=True))
    table[edge:, :edge] = right[:, : size - edge].T
    cholesky_inverse(factor, out=inverse).neg_()
    return table
