"""What could be cut in a model, and what could not and why."""

from dataclasses import dataclass

import numpy as np

from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.report.reach import find_unprunable_macs
from tp_mtlasso.compression.report.report import skipped_lines
from tp_mtlasso.utils.tables import Table


@dataclass(frozen=True)
class Survey:
    """An overview of what can be pruned in a model, which prints as a table and a summary.

    Attributes:
        parameters: The model's number of parameters.
        macs: The model's multiply-accumulates for one sample.
        widths: The width of each hidden layer that can be cut, in channels or heads, by name.
        factorable: The number of layers that can be factorised.
        blocks: The number of residual blocks that can be removed.
        skipped: The reason why each group or module is left alone, by name.
        out_of_reach: The shares of the MACs that no cut can reduce, by reason.
        by_widths: The share of the MACs in layers that narrowing affects, without factorising or
            removing blocks.
        by_channels: That share without cutting attention heads or residual streams either.
        attention_layers: How many of the `widths` are counted in attention heads.
        streams: How many of the `widths` are residual streams.
    """

    parameters: int
    macs: int
    widths: dict[str, int]
    factorable: int
    blocks: int
    skipped: dict[str, str]
    out_of_reach: dict[str, float]
    by_widths: float
    by_channels: float
    attention_layers: int
    streams: int

    @classmethod
    def of(cls, student: Student) -> "Survey":
        """Return the survey of what can be cut in `student`."""
        macs = student.sizes.macs
        shares, touched = macs.items(macs.full) / max(macs.total, 1), macs.inputs + macs.outputs > 0
        plain = np.array([not (layer.heads or layer.stream) for layer in student.layers], bool)
        return cls(
            round(student.sizes.parameters.total),
            round(student.sizes.macs.total),
            {x.name + " (heads)" * x.heads: x.width * x.unit for x in student.layers},
            len(student.factorable),
            len(student.blocks),
            student.intact_reasons | student.skipped,
            find_unprunable_macs(student),
            float(shares @ touched.any(1)),
            float(shares @ touched[:, plain].any(1)),
            sum(layer.heads for layer in student.layers),
            sum(layer.stream and not layer.heads for layer in student.layers),
        )

    @property
    def reachable(self) -> float:
        """The share of the MACs that some kind of cut can reduce."""
        return max(1 - sum(self.out_of_reach.values()), 0.0)

    def __str__(self) -> str:
        """Return a table of the widths, the reasons for what is skipped, and a summary."""
        widths = Table(("layer", "width"), [(name, f"{n:,}") for name, n in self.widths.items()])
        shares = [
            f"{share:.1%} of the MACs are out of reach, in a layer or layers with this reason: "
            f"{why}."
            for why, share in self.out_of_reach.items()
        ]
        reasons = "\n".join([*skipped_lines(self.skipped), *shares])
        return "\n\n".join(filter(None, [widths.text(), reasons, "\n".join(self._summary_lines())]))

    def _summary_lines(self) -> list[str]:
        """Return the model's size, a line for each kind of cut, and how much those can reach."""
        hidden_layers = len(self.widths) - self.attention_layers - self.streams
        return [
            f"The model has {self.parameters:,} parameters, and takes {self.macs:,} "
            "multiply-accumulates (MACs) for one sample.",
            f"  {_count(hidden_layers, 'hidden layer')} can be narrowed.",
            f"  {_count(self.attention_layers, 'attention layer')} can be cut to fewer heads.",
            f"  {_count(self.streams, 'residual stream')} can be narrowed.",
            f"  {_count(self.factorable, 'layer')} can be factorised into two thinner ones.",
            f"  {_count(self.blocks, 'residual block')} can be removed.",
            f"These cuts reach the layers that take {self.reachable:.0%} of the MACs.",
        ]


def _count(number: int, noun: str) -> str:
    """Return `noun` with its count, such as "No layer", "1 layer" or "12 layers"."""
    return f"{number or 'No'} {noun}{'s' * (number > 1)}"
