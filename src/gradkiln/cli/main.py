"""The command line."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gradkiln._errors import Error
from gradkiln._version import VERSION
from gradkiln.cli.devices import devices_arguments, list_devices
from gradkiln.cli.models import BUILT_IN
from gradkiln.cli.train import train


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


_count = _number(int, "a whole number from 1 up", lambda n: n >= 1)
_seed = _number(int, "a whole number from 0 up", lambda n: n >= 0)
_amount = _number(float, "a number from 0 up", lambda x: 0 <= x < math.inf)
_share = _number(float, "a number between 0 and 1", lambda x: 0 < x < 1)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    return name, tuple(int(_count(size)) for size in sizes.split(",") if sizes)


def _parser() -> argparse.ArgumentParser:
    # Abbreviated flags would stop working as soon as a new flag began alike.
    parser = argparse.ArgumentParser(prog="gradkiln", description="Train neural networks.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gradkiln {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, about, run, add_arguments in (
        ("train", "Train a classifier, and write its weights and metrics.", train, _train_arguments),
        ("export", "Write a run or an MXNet checkpoint as an ONNX file.", _export, _export_arguments),
        ("devices", "List the devices, and what to install for more.", list_devices, devices_arguments),
    ):
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=run)
        add_arguments(command.add_argument)
    return parser


def _train_arguments(add: Callable[..., object]) -> None:
    add(
        "model",
        metavar="MODEL",
        help=f"{', '.join(BUILT_IN)}, X.onnx, an MXNet X-symbol.json, or file.py:function that returns a module",
    )
    add("--data", required=True, help="digits, a folder of IDX files, or an .npz file with x and y")
    add("--epochs", type=_count, default=10, metavar="N", help="default: 10")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--overwrite", action="store_true", help="replace a run that is already in DIR")
    add("--seed", type=_seed, default=0, metavar="N", help="for weights, shuffling and dropout; default: 0")
    add("--batch-size", type=_count, default=64, metavar="N", help="default: 64")
    add("--optimizer", choices=["adamw", "adam", "sgd"], default="adamw", help="default: adamw")
    add("--lr", type=_amount, metavar="X", help="learning rate; default: 0.001, or 0.01 for sgd")
    add("--momentum", type=_amount, metavar="X", help="for sgd; default: 0.9")
    add("--weight-decay", type=_amount, metavar="X", help="default: 0.01 for adamw, else 0")
    add("--schedule", choices=["cosine", "constant"], default="cosine", help="of the learning rate; default: cosine")
    add("--val-fraction", type=_share, metavar="X", help="share held out; default: the data's own test part, else 0.2")
    add("--normalize", choices=["standard", "none"], default="standard", help="of the samples; default: standard")
    add("--weights", type=Path, metavar="FILE", help="start from the weights in a safetensors or MXNet .params file")
    add("--cut", metavar="NAME", help="end an ONNX or MXNet model at this tensor or layer, and add a new head")
    add("--device", default="cpu", metavar="NAME[,NAME]", help="several devices share each batch; default: cpu")
    add("--threads", type=_count, metavar="N", help="of each device; default: GRADKILN_THREADS, or the usable cores")
    add("--quiet", action="store_true", help="print nothing but errors")


def _export_arguments(add: Callable[..., object]) -> None:
    add("source", type=Path, metavar="SOURCE", help="the folder of a run, or an MXNet X-symbol.json")
    add("--out", type=Path, metavar="FILE", help="default: model.onnx in the run's folder, or X.onnx beside the symbol")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--model", metavar="MODEL", help="the file.py:function that the run was trained from")
    about = "of one sample for a symbol, such as 3,224,224; with several inputs, NAME=SHAPE once for each"
    add("--input-shape", type=_named_shape, action="append", metavar="SHAPE", help=about)
    add("--weights", type=Path, metavar="FILE", help="a symbol's .params file; default: the newest beside it")


def _export(options: argparse.Namespace) -> None:
    from gradkiln.cli.export import export  # here, since it needs the onnx package

    export(options)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (Error, OSError) as error:
        print(f"gradkiln: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gradkiln: interrupted.", file=sys.stderr)
        return 130
    return 0
