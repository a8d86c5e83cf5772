"""A replacement for an LSTM or a GRU that loops over time with plain linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tp_mtlasso.model.replacement.unpacked import Unpacked, linear_from

State = tuple[Tensor, ...]  # This is (h,) for a GRU, and (h, c) for an LSTM.


class Cell(nn.Module):
    """One layer of an LSTM or a GRU in one direction, as two linear layers.

    Attributes:
        ih: The layer from the input to the gates.
        hh: The layer from the hidden state to the gates.
    """

    def __init__(self, packed: nn.RNNBase, suffix: str) -> None:
        """Share the weights of `packed` whose names end in `suffix`, such as "l0_reverse"."""
        super().__init__()
        self.ih, self.hh = (
            linear_from(
                getattr(packed, f"weight_{side}_{suffix}"),
                getattr(packed, f"bias_{side}_{suffix}", None),
            )
            for side in ("ih", "hh")
        )
        self._backward = suffix.endswith("reverse")
        self._is_lstm = isinstance(packed, nn.LSTM)

    def forward(self, x: Tensor, state: State | None, real: Tensor | None) -> tuple[Tensor, State]:
        """Run the recurrence over a batch of sequences.

        Args:
            x: The inputs, of shape (samples, time, features).
            state: The initial state, or None for zeros.
            real: A mask of shape (samples, time) that is False at padding, where the state is
                carried over unchanged. None means that there is no padding.

        Returns:
            The outputs, of shape (samples, time, hidden), and the final state.
        """
        input_gates = self.ih(x)
        outputs = {}
        state = state or (x.new_zeros(len(x), self.hh.in_features),) * (2 if self._is_lstm else 1)
        for t in range(x.shape[1])[:: -1 if self._backward else 1]:
            new = self._step(input_gates[:, t], *state)
            if real is not None:
                new = tuple(a.where(real[:, t, None], b) for a, b in zip(new, state, strict=True))
            state, outputs[t] = new, new[0]
        return torch.stack([outputs[t] for t in sorted(outputs)], 1), state

    def _step(self, input_gates: Tensor, h: Tensor, c: Tensor | None = None) -> State:
        """Return the state after one time step of an LSTM, or of a GRU if `c` is None.

        `input_gates` is the output of the layer `ih` for this step, and `h` and `c` are the
        previous hidden and cell states.
        """
        if c is not None:
            i, f, g, o = (input_gates + self.hh(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            return o.sigmoid() * c.tanh(), c
        r, z, n = input_gates.chunk(3, 1)
        hidden_r, hidden_z, hidden_n = self.hh(h).chunk(3, 1)
        n = (n + (r + hidden_r).sigmoid() * hidden_n).tanh()
        return (n + (z + hidden_z).sigmoid() * (h - n),)


class Unrolled(Unpacked):
    """An `nn.LSTM` or `nn.GRU` as one `Cell` of linear layers for each layer and direction."""

    must_pack = True

    def __init__(self, packed: nn.RNNBase) -> None:
        super().__init__()
        for name in ("num_layers", "bidirectional", "batch_first", "dropout"):
            setattr(self, name, getattr(packed, name))
        self._directions = ("", "_reverse") if packed.bidirectional else ("",)
        suffixes = (f"l{i}{end}" for i in range(packed.num_layers) for end in self._directions)
        self.cells: Any = nn.ModuleDict({suffix: Cell(packed, suffix) for suffix in suffixes})
        self.take_over(packed, dict(packed.named_parameters()))

    @classmethod
    def can_replace(cls, module: nn.Module) -> bool:
        """Return whether `module` runs the standard LSTM or GRU `forward`, without a projection."""
        return type(module).forward in (nn.LSTM.forward, nn.GRU.forward) and not module.proj_size

    @property
    def hidden_size(self) -> int:
        """The current width of the hidden state in the first layer."""
        return int(self.cells["l0"].hh.in_features)

    def flatten_parameters(self) -> None:
        """Do nothing. This exists because many models call it on their LSTM in `forward`."""

    def peers(self) -> list[nn.Module]:
        """Return every cell's input-to-gates layer, since all cells must have one hidden size."""
        return [cell.ih for cell in self.cells.values()]

    def packed_weights(self) -> dict[str, Tensor]:
        """Return the cells' parameters under torch's names for them, such as "weight_ih_l0"."""
        names = ((name.split("."), p) for name, p in self.cells.named_parameters())
        return {f"{kind}_{side}_{suffix}": p for (suffix, side, kind), p in names}

    def packed_sizes(self) -> dict[str, int]:
        """Return the current `input_size` and `hidden_size`, to set on the original module."""
        return {"input_size": self.cells["l0"].ih.in_features, "hidden_size": self.hidden_size}

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Return the output sequence and the final state, as `nn.LSTM` or `nn.GRU` does."""
        x, lengths, real = input, None, None
        if isinstance(input, PackedSequence):
            x, lengths = pad_packed_sequence(input, batch_first=True)
            real = torch.arange(x.shape[1], device=x.device) < lengths.to(x.device)[:, None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        y, final = self._run_layers(x, (hx,) if isinstance(hx, Tensor) else hx, real)
        if lengths is not None:
            return pack_padded_sequence(y, lengths, True, input.sorted_indices is None), final
        return y if self.batch_first else y.transpose(0, 1), final

    def _run_layers(
        self, x: Tensor, initial: State | None, real: Tensor | None
    ) -> tuple[Tensor, Any]:
        """Run every layer and direction over `x`, of shape (samples, time, features).

        Args:
            x: The input sequences.
            initial: The initial state, each part of shape (cells, samples, hidden), or None for
                zeros.
            real: A mask of shape (samples, time) that is False at padding, or None.

        Returns:
            The last layer's outputs, and the final state: h for a GRU, or (h, c) for an LSTM.
        """
        finals: list[State] = []
        for layer in range(self.packed.num_layers):
            x = F.dropout(x, self.packed.dropout, self.training and layer > 0)
            outputs = []
            for direction in self._directions:
                cell = self.cells[f"l{layer}{direction}"]
                # The cells differ in width only during a trial cut. The states that go in and
                # come out then all have the width of the first cell.
                extra = cell.hh.in_features - self.hidden_size
                y, final = cell(
                    x,
                    initial and tuple(_resize_state(s[len(finals)], extra) for s in initial),
                    real,
                )
                outputs.append(y)
                finals.append(tuple(_resize_state(part, -extra) for part in final))
            x = torch.cat(outputs, 2)
        states = tuple(torch.stack(part) for part in zip(*finals, strict=True))
        return x, states if len(states) > 1 else states[0]


def _resize_state(state: Tensor, extra: int) -> Tensor:
    """Return `state` with `extra` zeros added to its last axis, or cropped if `extra` < 0."""
    return F.pad(state, (0, extra)) if extra else state
