"""What could be cut in a model, and what could not and why."""

from dataclasses import dataclass

import numpy as np

from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.report.reach import out_of_reach
from tp_mtlasso.report.report import skipped_lines
from tp_mtlasso.utils.tables import Table


@dataclass(frozen=True)
class Survey:
    parameters: int
    macs: int
    widths: dict[str, int]
    factorable: int
    blocks: int
    skipped: dict[str, str]
    out_of_reach: dict[str, float]
    by_widths: float  # the share of the MACs that is in reach with no factors and no blocks
    by_channels: float  # and with no heads and no residual widths either

    @classmethod
    def of(cls, student: Student) -> "Survey":
        macs = student.sizes.macs
        shares, touched = macs.items(macs.full) / max(macs.total, 1), macs.inputs + macs.outputs > 0
        plain = np.array([not (layer.heads or layer.stream) for layer in student.layers], bool)
        return cls(
            round(student.sizes.parameters.total),
            round(student.sizes.macs.total),
            {x.name + " (heads)" * x.heads: x.width * x.unit for x in student.layers},
            len(student.factorable),
            len(student.blocks),
            student.whole | student.skipped,
            out_of_reach(student),
            float(shares @ touched.any(1)),
            float(shares @ touched[:, plain].any(1)),
        )

    @property
    def reachable(self) -> float:
        """The share of the MACs."""
        return max(1 - sum(self.out_of_reach.values()), 0.0)

    def __str__(self) -> str:
        widths = Table(("layer", "width"), [(name, f"{n:,}") for name, n in self.widths.items()])
        summary = (
            f"{self.parameters:,} parameters and {self.macs:,} MACs, of which {self.reachable:.0%} "
            f"can be pruned: {len(self.widths)} width(s) can be cut, which reach "
            f"{self.by_widths:.0%}, {self.factorable} layer(s) factorised "
            f"and {self.blocks} block(s) removed."
        )
        shares = [f"{share:.1%} of the MACs: {why}." for why, share in self.out_of_reach.items()]
        return "\n".join([widths.text(), "", *skipped_lines(self.skipped), *shares, summary])
