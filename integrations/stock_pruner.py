"""Move a Torch-Pruning script over by changing two lines, then prune and fine-tune in turns.

Run it from the repository's root: python -m integrations.stock_pruner
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence

import torch_pruning as tp
from torch import Tensor, nn

import tp_mtlasso as mtl
from integrations import fashion


def prune_once(
    dense: nn.Sequential,
    images: Tensor,
    test: fashion.Split,
    ratio: float,
    *,
    lasso: bool,
    is_global: bool,
) -> tuple[float, float]:
    """Prune a copy of `dense`, and return its test accuracy before and after the refit.

    Args:
        dense: The trained model, which stays unchanged.
        images: The calibration images.
        test: The images and labels on which accuracy is measured.
        ratio: The share of the channels to cut.
        lasso: Whether channels are ranked by the lasso, or else by magnitude.
        is_global: Whether channels are ranked across all layers, or else within each.
    """
    model = copy.deepcopy(dense)
    if lasso:
        importance = mtl.MultiTaskLassoImportance(model, images)  # the line to change
    else:
        importance = tp.importance.GroupMagnitudeImportance()
    pruner = tp.pruner.BasePruner(
        model,
        (images[:1],),
        importance,
        pruning_ratio=ratio,
        global_pruning=is_global,
        ignored_layers=[model[-1]],
    )
    pruner.step()
    alone = fashion.measure_accuracy(model, test)
    mtl.refit(pruner, dense, images)  # the line to add
    return alone, fashion.measure_accuracy(model, test)


def prune_in_turns(
    model: nn.Sequential,
    images: Tensor,
    train: fashion.Split,
    test: fashion.Split,
    args: argparse.Namespace,
) -> None:
    """Prune, refit and fine-tune `model` in place in several turns, and print the accuracy."""
    pruner = tp.pruner.BasePruner(
        model,
        (images[:1],),
        mtl.MultiTaskLassoImportance(model, images),
        pruning_ratio=args.ratio,
        iterative_steps=args.turns,
        ignored_layers=[model[-1]],
    )
    for turn in range(1, args.turns + 1):
        before = copy.deepcopy(model)  # Refitting to this keeps what fine-tuning has gained.
        pruner.step()
        report = mtl.refit(pruner, before, images)
        refitted = fashion.measure_accuracy(model, test)
        fashion.fit(model, train, args.tuning_steps, learning_rate=0.005)
        print(
            f"turn {turn}: {report.params_after:,} parameters, {refitted:.2f}% refitted, "
            f"{fashion.measure_accuracy(model, test):.2f}% fine-tuned"
        )


def main(argv: Sequence[str] | None = None) -> None:
    """Train a CNN, compare four ways to prune it in one step, and then prune it in turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    fashion.add_arguments(parser)
    parser.add_argument("--ratio", type=float, default=0.7, help="share of the channels to cut")
    parser.add_argument("--turns", type=int, default=3, help="turns of pruning and fine-tuning")
    parser.add_argument("--tuning-steps", type=int, default=200, help="training steps in each turn")
    args = parser.parse_args(argv)

    dense, train, test = fashion.train_dense_model(args)
    images = train[0][: args.samples]
    print(f"dense: {fashion.measure_accuracy(dense, test):.2f}%")
    for is_global, scope in ((False, "local"), (True, "global")):
        for lasso, name in ((False, "magnitude"), (True, "lasso")):
            alone, refitted = prune_once(
                dense, images, test, args.ratio, lasso=lasso, is_global=is_global
            )
            print(f"{name}, {scope}: {alone:.2f}% alone, {refitted:.2f}% with refit")
    prune_in_turns(dense, images, train, test, args)


if __name__ == "__main__":
    main()
