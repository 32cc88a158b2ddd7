"""GridSample, AffineGrid and RoiAlign, which sample images at coordinates given by a tensor."""

from gradkiln._dtypes import arithmetic_type
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.operands import enum_attribute
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.nn.functional import sampling
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import require, where
from gradkiln.tensors.tensor import Tensor

# RoiAlign's adaptive samples are over half a pixel apart, so at most this many are within one pixel of any pixel.
_SAMPLES_NEAR_A_PIXEL = 6


@operator("GridSample")
def grid_sample(call: OpCall, x: Tensor, grid: Tensor) -> Tensor:
    mode = enum_attribute(call, "mode", ("linear", "nearest", "cubic", "bilinear", "bicubic"))
    padding = enum_attribute(call, "padding_mode", sampling.PADDING_MODES)
    return sampling.sample_on_grid("GridSample", x, grid, mode, padding, bool(call["align_corners"]))


@operator("AffineGrid")
def affine_grid(call: OpCall, theta: Tensor, size: Tensor) -> Tensor:
    shape = call.integers(size)
    return sampling.transformed_grid("AffineGrid", theta, shape, bool(call["align_corners"]), single_pixel=-1)


def _bins(call: OpCall, start: Tensor, end: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the start of each bin of each region, as (regions, bins, 1), and the length of the bins."""
    start, end = (edge.reshape(-1, 1, 1) * call["spatial_scale"] for edge in (start, end))
    length = end - start
    if enum_attribute(call, "coordinate_transformation_mode", ("output_half_pixel", "half_pixel")) == "half_pixel":
        start = start - 0.5
    else:
        length = length.clamp(min=1)
    return start + arange(count).unsqueeze(1) * (length / count), length / count


def _on_image(coords: Tensor, size: int) -> Tensor:
    return (coords >= -1) & (coords <= size)


def _fixed_taps(starts: Tensor, length: Tensor, size: int, samples: int) -> sampling.Taps:
    coords = starts + (arange(samples).to(length.dtype) + 0.5) * length / samples
    positions, weights = sampling.linear_taps(coords.clamp(0, size - 1))
    weights = where(_on_image(coords, size).unsqueeze(-1), weights, 0)
    return positions.clamp(max=size - 1).flatten(-2), weights.flatten(-2)


def _adaptive_weights(starts: Tensor, length: Tensor, size: int) -> Tensor:
    """Return each pixel's weight in each bin, as (regions, bins, size). A bin may have any number of samples."""
    starts, length = starts.unsqueeze(-1), length.unsqueeze(-1)
    samples, pixels = length.detach().ceil(), arange(size).unsqueeze(1)
    spacing = length / samples.clamp(min=1)
    first = where(samples > 1, ((pixels - 1 - starts) / spacing - 0.5).detach().floor().clamp(min=0), 0)
    numbers = first + arange(_SAMPLES_NEAR_A_PIXEL)
    coords = starts + (numbers + 0.5) * spacing
    tap_weights = (1 - (coords.clamp(0, size - 1) - pixels).abs()).relu() / samples.clamp(min=1)
    return where((numbers < samples) & _on_image(coords, size), tap_weights, 0).sum(-1)


@operator("RoiAlign")
def roi_align(call: OpCall, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    mode, samples = enum_attribute(call, "mode", ("avg", "max")), call["sampling_ratio"]
    counts = call["output_height"], call["output_width"]
    if x.ndim != 4 or 0 in x.shape[2:] or images.ndim != 1 or rois.shape != (*images.shape, 4):
        raise ShapeError(f"RoiAlign's X {x.shape}, rois {rois.shape} and batch_indices {images.shape} do not fit.")
    if min(counts) < 1 or samples < 0:
        raise ArgumentError(f"RoiAlign cannot make {counts} bins with a sampling_ratio of {samples}.")
    if mode == "max" and not samples:
        raise call.unsupported("the mode 'max' and a sampling_ratio of 0")
    if not rois.shape[0]:
        return x.new_zeros(0, x.shape[1], *counts)
    last = "batch - 1" if is_dynamic(x.shape[0]) else x.shape[0] - 1
    require((images >= 0) & (images < x.shape[0]), f"RoiAlign's batch_indices must lie in 0..{last}.")
    wide, (batch, channels, height, width) = x.to(arithmetic_type(x.dtype)), x.shape
    left, top, right, bottom = rois.to(wide.dtype).unbind(1)
    down, across = _bins(call, top, bottom, counts[0]), _bins(call, left, right, counts[1])
    if samples:
        rows, columns = _fixed_taps(*down, height, samples), _fixed_taps(*across, width, samples)
        taps = [(rows[0].unsqueeze(2), rows[1].unsqueeze(2)), (columns[0].unsqueeze(1), columns[1].unsqueeze(1))]
        terms = sampling.weighted_pixels(wide, images.reshape(-1, 1, 1), taps)
        y = terms.amax(-2) if mode == "max" else terms.sum(-2) / samples**2
    else:
        own_image = images.reshape(-1, 1, 1, 1) == arange(batch).unsqueeze(1)
        by_row = where(own_image, _adaptive_weights(*down, height).unsqueeze(2), 0).flatten(2)
        strips = (by_row @ wide.movedim(1, -1).flatten(2).flatten(0, 1)).unflatten(2, (width, channels))
        y = _adaptive_weights(*across, width).unsqueeze(1) @ strips
    return y.movedim(-1, 1).to(x.dtype)
