"""An LSTM or a GRU as a loop over linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tp_mtlasso.replacement.unpacked import Unpacked, linear

State = tuple[Tensor, ...]  # h, and an LSTM's c


class Cell(nn.Module):
    """One layer in one direction."""

    def __init__(self, packed: nn.RNNBase, suffix: str) -> None:
        super().__init__()
        self.ih, self.hh = (
            linear(
                getattr(packed, f"weight_{side}_{suffix}"),
                getattr(packed, f"bias_{side}_{suffix}", None),
            )
            for side in ("ih", "hh")
        )
        self._backward, self._is_lstm = suffix.endswith("reverse"), isinstance(packed, nn.LSTM)

    def forward(self, x: Tensor, state: State | None, real: Tensor | None) -> tuple[Tensor, State]:
        """`x` is samples × time × inputs. Where it is not `real`, the state stays."""
        drives, outputs = self.ih(x), {}
        state = state or (x.new_zeros(len(x), self.hh.in_features),) * (1 + self._is_lstm)
        for t in range(x.shape[1])[:: -1 if self._backward else 1]:
            new = self._step(drives[:, t], *state)
            if real is not None:
                new = tuple(a.where(real[:, t, None], b) for a, b in zip(new, state, strict=True))
            state, outputs[t] = new, new[0]
        return torch.stack([outputs[t] for t in sorted(outputs)], 1), state

    def _step(self, drive: Tensor, h: Tensor, c: Tensor | None = None) -> State:
        if c is not None:
            i, f, g, o = (drive + self.hh(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            return o.sigmoid() * c.tanh(), c
        (r, z, n), (own_r, own_z, own_n) = drive.chunk(3, 1), self.hh(h).chunk(3, 1)
        n = (n + (r + own_r).sigmoid() * own_n).tanh()
        return (n + (z + own_z).sigmoid() * (h - n),)


class Unrolled(Unpacked):
    must_pack = True

    def __init__(self, packed: nn.RNNBase) -> None:
        super().__init__()
        for name in ("num_layers", "bidirectional", "batch_first", "dropout"):
            setattr(self, name, getattr(packed, name))
        self._directions = ("", "_reverse")[: 1 + packed.bidirectional]
        suffixes = (f"l{i}{way}" for i in range(packed.num_layers) for way in self._directions)
        self.cells: Any = nn.ModuleDict({suffix: Cell(packed, suffix) for suffix in suffixes})
        self.keep(packed, dict(packed.named_parameters()))

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        return type(module).forward in (nn.LSTM.forward, nn.GRU.forward) and not module.proj_size

    @property
    def hidden_size(self) -> int:
        return int(self.cells["l0"].hh.in_features)

    def flatten_parameters(self) -> None:
        """Many models call this in their forward."""

    def peers(self) -> list[nn.Module]:
        return [cell.ih for cell in self.cells.values()]

    def packed_weights(self) -> dict[str, Tensor]:
        names = ((name.split("."), p) for name, p in self.cells.named_parameters())
        return {f"{kind}_{side}_{suffix}": p for (suffix, side, kind), p in names}

    def packed_sizes(self) -> dict[str, int]:
        return {"input_size": self.cells["l0"].ih.in_features, "hidden_size": self.hidden_size}

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        x, lengths, real = input, None, None
        if isinstance(input, PackedSequence):
            x, lengths = pad_packed_sequence(input, batch_first=True)
            real = torch.arange(x.shape[1], device=x.device) < lengths.to(x.device)[:, None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        y, final = self._run(x, (hx,) if isinstance(hx, Tensor) else hx, real)
        if lengths is not None:
            return pack_padded_sequence(y, lengths, True, input.sorted_indices is None), final
        return y if self.batch_first else y.transpose(0, 1), final

    def _run(self, x: Tensor, first: State | None, real: Tensor | None) -> tuple[Tensor, Any]:
        finals: list[State] = []
        for layer in range(self.packed.num_layers):
            x, outputs = F.dropout(x, self.packed.dropout, self.training and layer > 0), []
            for way in self._directions:
                cell = self.cells[f"l{layer}{way}"]
                # Only in a trial cut do the cells differ in width. The first then speaks for all.
                extra = cell.hh.in_features - self.hidden_size
                y, final = cell(
                    x, first and tuple(_padded(s[len(finals)], extra) for s in first), real
                )
                outputs.append(y)
                finals.append(tuple(_padded(part, -extra) for part in final))
            x = torch.cat(outputs, 2)
        states = tuple(torch.stack(part) for part in zip(*finals, strict=True))
        return x, states if len(states) > 1 else states[0]


def _padded(state: Tensor, extra: int) -> Tensor:
    return F.pad(state, (0, extra)) if extra else state
