"""The command's arguments and exit codes.

Each subcommand imports its module only when it runs, so that `--help` needs no torch.
"""

import functools
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import click

from tp_mtlasso.cli.advice import rephrase
from tp_mtlasso.cli.options import CompareOptions, InspectOptions, PruneOptions, VerifyOptions
from tp_mtlasso.errors import InfeasibleError, MTLassoError, MTLassoWarning
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD

FAILED_CHECK, BAD_INPUT = 1, 2
_SIGNALLED = 128  # By the shells' convention, the exit code is this plus the signal's number.
Options = TypeVar("Options")
Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]

_SHARE = click.FloatRange(0, 1, min_open=True)
_STOCK_HELP = "Allow only shapes that transformers' from_pretrained can open."
_EXAMPLES = """\b
Examples:
  tp-mtlasso prune timm:resnet50.a1_in1k --data photos/ -o slim/
  tp-mtlasso prune sentence-transformers/all-MiniLM-L6-v2 --data sentences.txt \\
      --ratio 0.25 --stock --int8 -o slim/
  tp-mtlasso prune my-reranker/ --data pairs.csv --column query --column passage \\
      --label-column relevant --max-drop 1 -o slim/
  tp-mtlasso prune mynets:build --weights net.safetensors --data x.npy --macs 0.5 -o slim/

MODEL is a transformers name or folder, timm:NAME, or module:factory. The exit code is 0 for
success, 1 for a damaged model, a failed check or a target out of reach, and 2 for bad input.
"""


def _combine(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies click's `decorators` as if they were stacked in order."""

    def decorate(command: Callback) -> Callback:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _subcommand(options_class: type[Options]) -> Callable[[Callable[[Options], bool]], Callback]:
    """Return a decorator that turns a function of typed options into a click callback.

    The callback gathers click's values into `options_class`, and exits with a code that says
    whether the function returned True.
    """

    def decorate(run: Callable[[Options], bool]) -> Callback:
        @functools.wraps(run)
        def callback(**values: object) -> None:
            _run_and_exit(run, options_class(**values))

        return callback

    return decorate


_trust = click.option(
    "--trust-remote-code",
    is_flag=True,
    help="Allow code that the model's folder holds or names to run.",
)
_model = _combine(
    click.argument("model"),
    click.option(
        "--weights",
        type=click.Path(True, dir_okay=False, path_type=Path),
        help="A safetensors file with the weights of a factory's or timm's model.",
    ),
    click.option(
        "--image-size",
        type=click.IntRange(1),
        help="For a factory: crop images to this many pixels, and normalise them as for ImageNet.",
    ),
    _trust,
)
_data = _combine(
    click.option(
        "--data",
        required=True,
        type=click.Path(True, path_type=Path),
        help="A folder of images or audio, or a file of texts, chats, a table or arrays "
        "(such as .txt, .json, .jsonl, .csv, .tsv, .parquet, .npy or .npz).",
    ),
    click.option(
        "--column",
        "columns",
        multiple=True,
        help="The name or number of a column or array to read. Repeat it for a pair of texts, a "
        "question and its context, or a source and its target.",
    ),
    click.option(
        "--label-column",
        metavar="NAME",
        help="The column of labels, which is never an input. With it, `prune` reports the real "
        "score before and after.",
    ),
    click.option(
        "--samples",
        type=click.IntRange(8),
        help="How many samples to draw.  [default: 512 images, 2048 texts, 64 windows]",
    ),
    click.option(
        "--length",
        type=click.IntRange(2),
        default=256,
        help="The maximum sequence length, in tokens.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0),
        default=0,
        help="The seed for drawing samples and for recovery.",
    ),
)
_output = _combine(
    click.option(
        "-o",
        "--output",
        required=True,
        type=click.Path(path_type=Path),
        help="The folder to write to. It must be new or empty, unless you pass --force.",
    ),
    click.option(
        "--force",
        is_flag=True,
        help="Write to a folder that is not empty. Only this command's own files are replaced.",
    ),
)


@click.group(
    epilog=_EXAMPLES,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(package_name="tp-mtlasso")
def main() -> None:
    """Make a trained model smaller and faster, with no labels."""


@main.command(epilog=_EXAMPLES, short_help="Prune a model, and write it with an ONNX file.")
@_combine(_model, _data, _output)
@click.option(
    "--quality",
    type=click.Choice(["close", "changed"]),
    help="Target: the fastest model whose verdict is at least this. A close model loses about a "
    "point at most.  [default: close, if no other target is given]",
)
@click.option(
    "--speedup",
    type=click.FloatRange(1, min_open=True),
    help="Target: run this many times as fast in ONNX Runtime on the CPU.",
)
@click.option("--macs", type=_SHARE, help="Target: keep this share of the multiply-accumulates.")
@click.option("--params", type=_SHARE, help="Target: keep this share of the parameters.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, min_open=True),
    help="Target: the smallest model whose outputs change by at most this share of their size.",
)
@click.option(
    "--ratio",
    type=click.FloatRange(0, 1, max_open=True),
    help="Target: cut this share of each hidden layer's neurons, and make no other kind of cut.",
)
@click.option(
    "--max-drop",
    metavar="D",
    type=click.FloatRange(0),
    help="Target: the smallest model whose score on your labels falls by at most this. It is in "
    "points out of 100 for accuracy, F1 and MRR (1 allows 90% to fall to 89%), and a plain "
    "difference for Spearman's correlation and R² (0.01 allows 0.90 to fall to 0.89).",
)
@click.option(
    "--eval",
    "eval_data",
    type=click.Path(True, path_type=Path),
    help="A labelled file, or a folder with a subfolder for each class, on which to report the "
    "real score before and after. It may be the same as --data.",
)
@click.option("--stock", is_flag=True, help=_STOCK_HELP)
@click.option(
    "--recover/--no-recover",
    default=True,
    help="Whether to recover accuracy after pruning, by distillation from the dense model.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    help="The time for recovery. More time gives a better or a faster model, if there is data for "
    "it.  [default: up to about ten minutes on one core, and less if it does not pay]",
)
@click.option(
    "--steps",
    type=click.IntRange(1),
    help="The number of training steps in recovery, in place of --minutes.",
)
@click.option(
    "--int8/--no-int8",
    default=None,
    help="Whether to ship an int8 file. The target, the verdict and the score are then that "
    "file's.  [default: wherever it pays under --quality, and otherwise no]",
)
@click.option(
    "--ignore", multiple=True, help="A layer to leave unpruned, by name or glob. Can be repeated."
)
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=1,
    help="The batch size at which speed is measured.",
)
@click.option(
    "--threads",
    type=click.IntRange(1),
    default=1,
    help="The number of CPU threads on which speed is measured.",
)
@click.option("--device", default="cpu", help="The device to prune on, such as cuda.")
@click.option(
    "--fail-on",
    type=click.Choice(["damaged", "changed", "never"]),
    default="damaged",
    help="Exit with code 1 if the verdict is this or worse.",
)
@_subcommand(PruneOptions)
def prune(options: PruneOptions) -> bool:
    """Prune MODEL, and write it with a verified ONNX file and a report."""
    from tp_mtlasso.cli.prune import run_prune

    return run_prune(options)


@main.command(short_help="Show what can be pruned in a model.")
@_model
@click.option(
    "--input-shape", help="For a factory: the shape of one input batch, such as 1,3,224,224."
)
@click.option("--stock", is_flag=True, help=_STOCK_HELP)
@_subcommand(InspectOptions)
def inspect(options: InspectOptions) -> bool:
    """Show what can be pruned in MODEL, and what cannot and why. No data is needed."""
    from tp_mtlasso.cli.inspect import run_inspect

    run_inspect(options)
    return True


@main.command(short_help="Compare the lasso with magnitude pruning.")
@_combine(_model, _data, _output)
@click.option(
    "--ratio",
    "ratios",
    type=click.FloatRange(0, 1, max_open=True),
    multiple=True,
    default=(0.25, 0.5, 0.75),
    help="A share of each hidden layer's neurons to cut. Can be repeated.",
)
@_subcommand(CompareOptions)
def compare(options: CompareOptions) -> bool:
    """Compare the lasso with magnitude pruning on MODEL, in a table and a picture."""
    from tp_mtlasso.cli.compare import run_compare

    run_compare(options)
    return True


@main.command(short_help="Check the ONNX files in a pruned model's folder.")
@click.argument("folder", type=click.Path(True, file_okay=False, path_type=Path))
@_combine(_data, _trust)
@click.option(
    "--against",
    metavar="MODEL",
    help="Also give each file a verdict against this dense model, and fail a badly damaged one. "
    "Samples that the slim model was fitted on are left out.",
)
@click.option(
    "--weights",
    type=click.Path(True, dir_okay=False, path_type=Path),
    help="A safetensors file with the weights of the --against model.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The change in the outputs to allow, as a share of their size.  "
    "[default: 0.001, or the verdict against a dense model]",
)
@_subcommand(VerifyOptions)
def verify(options: VerifyOptions) -> bool:
    """Check every ONNX file in a FOLDER that `prune` wrote, on any data."""
    from tp_mtlasso.cli.verify import run_verify

    return run_verify(options)


def _run_and_exit(run: Callable[[Options], bool], options: Options) -> NoReturn:
    """Run a subcommand with signals handled, print any error, and exit the process.

    The exit code is 0 if `run` returns True, 1 if it returns False or the target is out of reach,
    2 for any other error, and 128 plus the signal's number after a signal.
    """
    try:
        with SAFEGUARD.handling_signals(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            passed = run(options)
    except MTLassoError as error:
        click.echo(f"Error: {rephrase(str(error)) or error}", err=True)
        sys.exit(FAILED_CHECK if isinstance(error, InfeasibleError) else BAD_INPUT)
    except KeyboardInterrupt:
        click.echo("Interrupted. Nothing was written.", err=True)
        sys.exit(_SIGNALLED + (SAFEGUARD.received or signal.SIGINT))
    except Exception:
        # This is the model's own error, or a bug here. Python's exit code 1 would be mistaken for
        # a failed check.
        traceback.print_exc()
        sys.exit(BAD_INPUT)
    if SAFEGUARD.received is not None:
        sys.exit(_SIGNALLED + SAFEGUARD.received)
    sys.exit(0 if passed else FAILED_CHECK)


def _show_warning(
    message: Warning | str, category: type[Warning], *_: object, **__: object
) -> None:
    """Print this package's warnings, and drop other libraries', which are meant for programmers."""
    if issubclass(category, MTLassoWarning) and (text := rephrase(str(message))):
        click.echo(f"Warning: {text}", err=True)
