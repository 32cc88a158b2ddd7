"""`gradkiln export`, which writes a run or an MXNet checkpoint as an ONNX file."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from gradkiln import nn
from gradkiln._dtypes import float32
from gradkiln._errors import ArgumentError, FileError, UsageError
from gradkiln.cli import options as parse, runs
from gradkiln.cli.runs import RunMetadata
from gradkiln.cli.trained_model import trained_model
from gradkiln.tensors.tensor import Tensor

_FIXED_BATCH_NOTE = "the model cannot be exported with a variable batch size, so the file takes batches of 1"


class Prediction(nn.Module):
    """A run's model together with its preprocessing, so that it takes raw samples and predicts in the labels' units."""

    def __init__(self, model: nn.Module, run: RunMetadata) -> None:
        super().__init__()
        self.model = model
        self.needs_image_layout = run.stored_shape != run.input_shape
        for part, scaling in (("input", run.scaling), ("target", run.targets)):
            self.register_buffer(f"{part}_mean", scaling and scaling.mean.astype(float32))
            self.register_buffer(f"{part}_std", scaling and scaling.std.astype(float32))
        bounds = run.scaling and run.scaling.bounds
        self.register_buffer("input_low", bounds and bounds.low.astype(float32))
        self.register_buffer("input_high", bounds and bounds.high.astype(float32))

    def forward(self, x: Tensor) -> Tensor:
        buffers = vars(self)
        x = runs.as_images(x) if self.needs_image_layout else x
        if buffers["input_low"] is not None:
            x = x.maximum(buffers["input_low"]).minimum(buffers["input_high"])
        x = x if buffers["input_mean"] is None else (x - buffers["input_mean"]) / buffers["input_std"]
        y = runs.first_output(self.model(x))
        mean, std = buffers["target_mean"], buffers["target_std"]
        return y if mean is None else y.reshape(y.shape[0], -1) * std + mean

    def _state(self) -> dict[str, Tensor]:
        return self.model._state()


def add_arguments(add: parse.AddArgument) -> None:
    add("source", type=Path, metavar="SOURCE", help="a folder that `train` wrote, or an MXNet X-symbol.json")
    add("--out", type=Path, metavar="FILE", help="the file to write; default: SOURCE/model.onnx, or X.onnx for MXNet")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    parse.add_run_arguments(add)
    parse.add_input_shape_argument(add)
    add("--weights", type=Path, metavar="FILE", help="an MXNet .params file; default: the last epoch's X-NNNN.params")


def export(options: Namespace) -> None:
    import gradkiln.onnx  # noqa: F401  (if onnx is missing, this import says what to install)

    source: Path = options.source
    if not source.exists():
        raise FileError(f"there is no file or folder {source}.")
    if not source.is_dir() and source.suffix != ".json":
        raise ArgumentError(f"{source} is neither the folder of a run nor an MXNet X-symbol.json.")
    symbol_name = source.stem.removesuffix("-symbol")
    out: Path = options.out or (source.with_name(f"{symbol_name}.onnx") if source.is_file() else source / "model.onnx")
    runs.require_writable(out, options.overwrite, source if source.is_dir() else None)
    out.parent.mkdir(parents=True, exist_ok=True)
    (_export_run if source.is_dir() else _export_checkpoint)(source, out, options)
    print(f"wrote {out}")


def _export_run(folder: Path, out: Path, options: Namespace) -> None:
    from gradkiln.cli.onnx_model import declared_input, save_like
    from gradkiln.frontends.onnx.parsed_model import ValueInfo

    if options.weights or options.input_shape:
        raise ArgumentError("a run stores its weights and input shape, so leave out --weights and --input-shape.")
    run, model = trained_model(folder, options.model, options.best)
    network = cast(Any, model)
    declared, output = ValueInfo("input", None, None), "prediction" if run.targets else "logits"
    if run.model == runs.ONNX:
        declared, output = declared_input(network), network.output_names[0]
    elif run.model == runs.MXNET:
        declared, output = replace(declared, name=network.input_names[0]), network.output_names[0]
    declared = declared if run.stored_shape == run.input_shape else replace(declared, shape=None)
    example = np.zeros((1, *run.stored_shape), run.index_type or float32)
    if not save_like(Prediction(model, run), out, example, declared, output):
        print(_FIXED_BATCH_NOTE)
    print(f"{declared.name!r} takes {example.dtype} samples of shape {run.stored_shape}, as the data holds them")


def _export_checkpoint(symbol: Path, out: Path, options: Namespace) -> None:
    from gradkiln import onnx
    from gradkiln.cli.mxnet_model import WEIGHTS_ADVICE, load_network

    if options.model or options.best:
        raise ArgumentError(f"{'--model' if options.model else '--best'} works only with a run, not an MXNet symbol.")
    network, weights = load_network(symbol, options.weights, WEIGHTS_ADVICE)
    names = network.input_names
    shapes = parse.sample_shapes(symbol, dict.fromkeys(names), options.input_shape)
    examples = [np.zeros((1, *shapes[name]), float32) for name in names]
    try:
        onnx.save(network, out, *examples)
    except UsageError:
        onnx.save(network, out, *examples, dynamic_axes={})
        print(_FIXED_BATCH_NOTE)
    print(f"using the weights in {weights}")
