"""The command's arguments. It imports the rest on first use, so that --help answers at once."""

import importlib
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from tp_mtlasso.errors import InfeasibleError, MTLassoError, MTLassoWarning
from tp_mtlasso.utils.safeguard import SAFEGUARD

FAILED_CHECK, BAD_INPUT = 1, 2
_SIGNALLED = 128  # shells add the number of the signal to this
Decorator = Callable[[Any], Any]

_SHARE = click.FloatRange(0, 1, min_open=True)
_EXAMPLES = """\b
Examples:
  tp-mtlasso prune timm:resnet50.a1_in1k --data photos/ --speedup 1.5 -o slim/
  tp-mtlasso prune sentence-transformers/all-MiniLM-L6-v2 --data sentences.txt \\
      --ratio 0.25 --stock --int8 -o slim/
  tp-mtlasso prune mynets:build --weights net.safetensors --data x.npy --macs 0.5 -o slim/

MODEL is a transformers name or folder, timm:NAME, or module:factory. The exit code is 0 for
success, 1 for a damaged model, a failed check or a target out of reach, and 2 for bad input.
"""


def _options(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_trust = click.option(
    "--trust-remote-code", is_flag=True, help="Run code that the model's folder holds or names."
)
_model = _options(
    click.argument("model"),
    click.option(
        "--weights",
        type=click.Path(True, dir_okay=False, path_type=Path),
        help="A safetensors file, for a factory or timm.",
    ),
    click.option(
        "--image-size",
        type=click.IntRange(1),
        help="For a factory: crop images to this, and normalise them as for ImageNet.",
    ),
    _trust,
)
_data = _options(
    click.option(
        "--data",
        required=True,
        type=click.Path(True, path_type=Path),
        help="A folder of images, or a .txt, .jsonl, .csv, .tsv, .parquet, .npy or .npz file.",
    ),
    click.option("--column", help="The name or number of the column or array to read."),
    click.option(
        "--samples",
        type=click.IntRange(8),
        help="How many to draw.  [default: 512 images, 2048 texts, 64 windows]",
    ),
    click.option(
        "--length", type=click.IntRange(2), default=256, help="The most tokens in a text."
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, help="For the sample and for recovery."
    ),
)
_output = _options(
    click.option(
        "-o", "--output", required=True, type=click.Path(path_type=Path), help="A new folder."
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


@main.command(epilog=_EXAMPLES)
@_options(_model, _data, _output)
@click.option(
    "--speedup",
    type=click.FloatRange(1, min_open=True),
    help="Times as fast in ONNX Runtime, on one CPU thread.  [the default target: 1.5]",
)
@click.option("--macs", type=_SHARE, help="The share of the multiply-accumulates to keep.")
@click.option("--params", type=_SHARE, help="The share of the parameters to keep.")
@click.option(
    "--tolerance", type=click.FloatRange(0, min_open=True), help="The output error to allow."
)
@click.option(
    "--ratio",
    type=click.FloatRange(0, 1, max_open=True),
    help="The share of each hidden layer to cut, and nothing else.",
)
@click.option("--stock", is_flag=True, help="Only shapes that from_pretrained can open.")
@click.option(
    "--recover/--no-recover", default=True, help="Distil from the dense model afterwards."
)
@click.option(
    "--steps", type=click.IntRange(1), help="Of recovery.  [default: by the model's size]"
)
@click.option("--int8", is_flag=True, help="Also write a quantised file, and compare all four.")
@click.option(
    "--ignore", multiple=True, help="A layer to leave alone, by name or glob. Repeatable."
)
@click.option("--batch-size", type=click.IntRange(1), default=1, help="Of the input that is timed.")
@click.option("--device", default="cpu", help="Where to prune, such as cuda.")
@click.option(
    "--fail-on",
    type=click.Choice(["damaged", "changed", "never"]),
    default="damaged",
    help="Exit with 1 at that verdict, or a worse one.",
)
def prune(**options: Any) -> None:
    """Prune MODEL, and write it with a verified ONNX file and a report."""
    _run("prune", options)


@main.command()
@_model
@click.option("--input-shape", help="For a factory: of one batch, such as 1,3,224,224.")
@click.option("--stock", is_flag=True, help="Only shapes that from_pretrained can open.")
def inspect(**options: Any) -> None:
    """Show what can be pruned in MODEL, and what cannot and why. Needs no data."""
    _run("inspect", options)


@main.command()
@_options(_model, _data, _output)
@click.option(
    "--ratio",
    "ratios",
    type=click.FloatRange(0, 1, max_open=True),
    multiple=True,
    default=(0.25, 0.5, 0.75),
    help="A share of each hidden layer to cut. Repeatable.",
)
def compare(**options: Any) -> None:
    """Set the lasso beside magnitude pruning, in a table and a picture."""
    _run("compare", options)


@main.command()
@click.argument("folder", type=click.Path(True, file_okay=False, path_type=Path))
@_options(_data, _trust)
@click.option(
    "--against", metavar="MODEL", help="The dense model.  [default: the folder's slim one]"
)
@click.option(
    "--weights", type=click.Path(True, dir_okay=False, path_type=Path), help="Of that model."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The output error to allow.  [default: 0.001, or 0.1 against a dense model]",
)
def verify(**options: Any) -> None:
    """Check every ONNX file in a FOLDER that `prune` wrote, on any data."""
    _run("verify", options)


def _run(name: str, options: dict[str, Any]) -> None:
    try:
        with SAFEGUARD.handling_signals(), warnings.catch_warnings():
            warnings.showwarning = _show
            passed = importlib.import_module(f"tp_mtlasso.cli.{name}").run(
                SimpleNamespace(**options)
            )
    except MTLassoError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(FAILED_CHECK if isinstance(error, InfeasibleError) else BAD_INPUT)
    except KeyboardInterrupt:
        click.echo("Interrupted. Nothing was written.", err=True)
        sys.exit(_SIGNALLED + (SAFEGUARD.received or signal.SIGINT))
    except Exception:  # the model's own, or a fault of ours. Python's 1 would be a failed check
        traceback.print_exc()
        sys.exit(BAD_INPUT)
    if SAFEGUARD.received is not None:
        sys.exit(_SIGNALLED + SAFEGUARD.received)
    sys.exit(0 if passed else FAILED_CHECK)


def _show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, MTLassoWarning):  # other libraries' are for their programmers
        click.echo(f"Warning: {message}", err=True)
