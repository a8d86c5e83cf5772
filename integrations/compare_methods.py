"""Compare the lasso with magnitude pruning at identical widths, as a table and a picture.

Run it from the repository's root: python -m integrations.compare_methods --plot comparison.png
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import tp_mtlasso as mtl
from integrations import fashion


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion.add_arguments(parser)
    parser.add_argument(
        "--ratios",
        type=float,
        nargs="+",
        default=[0.25, 0.5, 0.625, 0.75, 0.875],
        help="shares of each layer's channels to cut",
    )
    parser.add_argument("--plot", type=Path, help="where to save the picture")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    args = parser.parse_args(argv)

    model, train, test = fashion.trained(args)
    images = train[0][: args.samples]
    comparison = mtl.compare(
        model, images[:1], images, lambda slim: fashion.accuracy(slim, test), args.ratios
    )
    print(comparison)
    if args.plot:
        comparison.plot(args.plot, metric="Fashion-MNIST test accuracy, %")
    if args.json:
        args.json.write_text(json.dumps(comparison.to_rows(), indent=1))


if __name__ == "__main__":
    main()
