"""Sample calls of each overload that PyTorch tags as Core ATen."""

from functools import cache, partial

import torch
from torch.utils import _pytree as pytree

aten = torch.ops.aten

LEFT_OUT = {
    "whose result's shape depends on data": "nonzero.default",
    "on complex numbers": "_fft_c2r.default _fft_r2c.default",
    "that return a Python number": (
        "_local_scalar_dense.default sym_is_contiguous.default sym_numel.default sym_size.int "
        "sym_storage_offset.default sym_stride.int"
    ),
}
_WRAPPERS = {
    # Its other results are notes for PyTorch's backward kernel, and differ between PyTorch's own devices.
    "_embedding_bag": lambda op, *args: op(*args)[0],
    # A compiled function cannot change the shape of its caller's tensor.
    "resize_": lambda op, x, shape: op(x.clone(), shape),
}


@cache
def core():
    names = {n[6:].partition(".")[0] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")}
    overloads = [getattr(getattr(aten, name), each) for name in names for each in getattr(aten, name).overloads()]
    left_out = " ".join(LEFT_OUT.values()).split()
    return {
        x.__name__: x for x in sorted(overloads, key=str) if torch.Tag.core in x.tags and x.__name__ not in left_out
    }


def _normal(*shape):
    return torch.randn(shape) * 2


def _positive(*shape):
    return torch.rand(shape) + 0.5


def _below(limit, *shape):
    return torch.randint(limit, shape)


def _call(*args, **kwargs):
    return args, kwargs


def _elementwise(op):
    """Two calls that fit the schema: on any numbers with broadcasting, and on numbers between 0 and 1."""
    required = [x for x in op._schema.arguments if not x.has_default_value()]
    for tensors, number in (([_normal(3, 5), _normal(5)], 2), ([_positive(3, 5) - 0.5, _positive(3, 1)], 0.7)):
        yield _call(*(tensors.pop(0) if str(x.type) == "Tensor" else number for x in required))


def _convolutions():
    return [
        (_normal(2, 4, 9), _normal(6, 2, 3), _normal(6), [2], [1], [2], False, [0], 2),
        (_normal(2, 3, 6, 5), _normal(4, 3, 3, 2), None, [1, 2], [1, 0], [1, 1], False, [0, 0], 1),
        (_normal(2, 4, 3, 4), _normal(4, 3, 2, 3), _normal(6), [2, 2], [0, 1], [1, 1], True, [1, 0], 2),
        (_normal(1, 2, 3, 4, 3), _normal(3, 2, 2, 2, 2), _normal(3), [1], [1], [1], False, [0], 1),
    ]


def _backward_calls():
    image, every = _normal(2, 4, 7, 6), [True] * 3
    convolutions = []
    for (x, weight, bias, *geometry), mask in zip(_convolutions(), [every, [True, False, False]] * 2, strict=True):
        dy = torch.randn_like(aten.convolution(x, weight, bias, *geometry))
        convolutions.append(_call(dy, x, weight, [dy.shape[1]], *geometry, mask))
    windows = [3, 2], [2, 1], [1, 1]
    maxima, indices = aten.max_pool2d_with_indices(image, *windows, [1, 2], True)
    averages = [(*windows, True, False, None), ([2], [], [0], False, True, 3)]
    weight, bias, gains = _normal(7, 6), _normal(7, 6), _normal(4)
    layer = aten.native_layer_norm(image, [7, 6], weight, bias, 1e-5)[1:]
    group = aten.native_group_norm(image, gains, None, 2, 4, 42, 2, 1e-5)[1:]
    dy = torch.randn_like(image)
    return {
        "convolution_backward": convolutions,
        "_adaptive_avg_pool2d_backward": [_call(_normal(2, 4, 3, 4), image), _call(_normal(4, 9, 1), image[0])],
        "avg_pool2d_backward": [_call(torch.randn_like(aten.avg_pool2d(image, *x)), image, *x) for x in averages],
        "max_pool2d_with_indices_backward": [_call(torch.randn_like(maxima), image, *windows, [1, 2], True, indices)],
        "embedding_dense_backward": [_call(_normal(3, 4, 5), _below(6, 3, 4), 7, *x) for x in [(-1, False), (2, True)]],
        "native_layer_norm_backward": [
            _call(dy, image, [7, 6], *layer, weight, bias, every),
            _call(dy, image, [7, 6], *layer, None, None, [True, False, False]),
        ],
        "native_group_norm_backward": [
            _call(dy, image, *group, gains, 2, 4, 42, 2, every),
            _call(dy, image, *group, None, 2, 4, 42, 2, [True, False, False]),
        ],
    }


def _layer_calls():
    line, image, volume = _normal(2, 4, 9), _normal(2, 4, 7, 6), _normal(2, 2, 4, 5, 3)
    affine, running = (_normal(4), _normal(4)), (_normal(4), _positive(4))
    bags = _normal(7, 3), _below(7, 9), torch.tensor([0, 2, 2, 6])
    grid = _normal(2, 3, 5, 2) / 2
    return {
        "_adaptive_avg_pool2d": [_call(image, [3, 4]), _call(image[0], [1, 1])],
        "_adaptive_avg_pool3d": [_call(volume, [3, 2, 4])],
        "adaptive_avg_pool1d": [_call(line, [4])],
        "avg_pool1d": [_call(line, [3], [2], [1], True, False)],
        "avg_pool2d": [_call(image, [2]), _call(image, [3, 2], [2, 1], [1, 1], True, False, 5)],
        "avg_pool3d": [_call(volume, [2, 3, 2], [1, 2, 1], [1, 1, 0], True, False)],
        "max_pool2d_with_indices": [_call(image, [2]), _call(image, [3, 2], [2, 1], [1, 1], [1, 2], True)],
        "max_pool3d_with_indices": [_call(volume, [2, 3, 2], [1, 2, 1], [1, 1, 0])],
        "convolution": [_call(*arguments) for arguments in _convolutions()],
        "col2im": [_call(_normal(2, 12, 12), [5, 6], [2, 3], [2, 1], [0, 1], [2, 1])],
        "_cdist_forward": [_call(_normal(2, 3, 4), _normal(5, 4), p, None) for p in (2.0, 1.0, 0.5, torch.inf)],
        "_pdist_forward": [_call(_normal(5, 3), p) for p in (2.0, 3.0, torch.inf)],
        "_embedding_bag": [
            *(_call(*bags, False, mode, False, None, False, 2) for mode in range(3)),
            _call(*bags, False, 0, False, _normal(9)),
        ],
        "embedding": [_call(_normal(7, 3), _below(7, 2, 5)), _call(_normal(7, 3), _below(7, 9), 2, True)],
        "_softmax _log_softmax": [_call(line, 1, False), _call(_normal(), -1, False)],
        "_native_batch_norm_legit.default": [_call(image, *affine, *running, x, 0.2, 1e-5) for x in (True, False)],
        "_native_batch_norm_legit.no_stats": [_call(image, *affine, True, 0.1, 1e-5)],
        "_native_batch_norm_legit_no_training": [_call(line, None, None, *running, 0.1, 1e-3)],
        "native_group_norm": [_call(image, *x, 2, 4, 42, 2, 1e-5) for x in (affine, (None, None))],
        "native_layer_norm": [_call(line, [9], _normal(9), _normal(9), 1e-5), _call(line, [4, 9], None, None, 0.1)],
        "native_dropout": [_call(line, 0.3, True), _call(line, 0.3, False), _call(line, 1.0, None)],
        "grid_sampler_2d": [_call(image, grid, mode, (mode + n) % 3, n == 1) for mode in range(3) for n in range(3)],
        "upsample_bilinear2d": [_call(image, [9, 4], True, None), _call(image, None, False, [1.7, 2.0])],
        "upsample_nearest2d": [_call(image, [9, 4], None), _call(image, None, [1.7, 2.0])],
        "constant_pad_nd": [_call(image, [1, 2, -1, 0]), _call(line, [2, 0], 3)],
        "reflection_pad1d": [_call(line, [3, 1])],
        "reflection_pad2d replication_pad2d": [_call(image, [3, 1, 0, 2])],
        "reflection_pad3d replication_pad3d": [_call(volume, [2, 1, 0, 2, 1, 1])],
        "elu": [_call(line), _call(line, 0.5, 2, 3)],
        "gelu": [_call(line), _call(line, approximate="tanh")],
        "hardtanh": [_call(line), _call(line, 0, 3)],
        "leaky_relu": [_call(line), _call(line, 0.3)],
        "mm": [_call(_normal(3, 4), _normal(4, 5))],
        "bmm": [_call(_normal(2, 3, 4), _normal(2, 4, 5))],
        "addmm": [_call(_normal(5), _normal(3, 4), _normal(4, 5), **x) for x in ({}, {"beta": 2, "alpha": 3})],
    }


def _tensor_calls():
    x, row, index = _normal(3, 4, 5), _normal(5), _below(4, 3, 2, 5)
    distinct = torch.rand(3, 4, 5).argsort(1)[:, :2]
    return {
        "_to_copy": [_call(x, dtype=dtype) for dtype in (torch.float64, torch.int32, torch.bool)],
        "alias clone mean.default prod.default any.default": [_call(x / 2)],
        "amax amin any.dims sum.dim_IntList mean.dim": [_call(x, [0, 2]), _call(x, [-1], True), _call(x, [])],
        "any.dim argmax argmin prod.dim_int": [_call(x, 1), _call(x, -1, True)],
        "max.dim min.dim": [_call(x, 1), _call(x, -1, True)],
        "var.correction": [_call(x), _call(x, [0, 2], correction=0, keepdim=True)],
        "var.dim": [_call(x, [1]), _call(x, [0, 2], False, True)],
        "cumsum": [_call(x, 1), _call(x, -1, dtype=torch.float64)],
        "sort": [_call(x), _call(x, 1, True)],
        "topk": [_call(torch.randperm(60).view(3, 4, 5).float(), 2, *y) for y in [(), (1, False)]],
        "arange": [_call(1, 9, 2), _call(0.5, -3, -0.75)],
        "empty rand randn": [_call([2, 3]), _call([], dtype=torch.float64)],
        "empty_strided": [_call([2, 3], [1, 2])],
        "randperm": [_call(7)],
        "full": [_call([2, 3], 1.5), _call([2], 7), _call([], True)],
        "full_like fill": [_call(x, 3)],
        "scalar_tensor": [_call(2.5), _call(3, dtype=torch.int32)],
        "as_strided": [_call(x, [4, 3], [2, 7], 5), _call(x, [3, 3], [1, 1])],
        "cat": [_call([x, _normal(3, 2, 5)], 1), _call([row, row, _normal(0)])],
        "copy": [_call(x, row), _call(x, _below(9, 3, 4, 5))],
        "diagonal": [_call(x), _call(x, -1, 2, 1)],
        "expand": [_call(row, [2, 3, -1]), _call(x[:, :1], [3, 4, 5])],
        "flip": [_call(x, [0, -1])],
        "permute": [_call(x, [2, 0, 1])],
        "repeat": [_call(x, [2, 1, 1, 3])],
        "resize_": [_call(x, [6, 10]), _call(x, [2, 7])],
        "select": [_call(x, 1, -2)],
        "select_scatter": [_call(x, _normal(3, 5), 1, 2)],
        "slice": [_call(x, 2, 1, None, 2), _call(x, 0, -2, 99)],
        "slice_scatter": [_call(x, _normal(3, 4, 2), 2, 1, None, 2)],
        "split_with_sizes": [_call(x, [1, 0, 3], 1)],
        "squeeze.dim unsqueeze": [_call(x[:, :1], 1), _call(x, -1)],
        "squeeze.dims": [_call(x[:1, :, :1], [0, 1, 2])],
        "view": [_call(x, [6, -1])],
        "gather": [_call(x, 1, index)],
        "index": [_call(x, [None, index[0], index[1]]), _call(x, [_below(3, 6) - 3])],
        "index_put": [_call(x, [torch.tensor([2, 0])], row), _call(x, [_below(3, 6), _below(4, 6)], row, True)],
        "index_select": [_call(x, 1, _below(4, 6))],
        "masked_scatter": [_call(x, row > 0, _normal(60))],
        "scatter.src": [_call(x, 1, distinct, _normal(3, 2, 5))],
        "scatter.value": [_call(x, 1, index, 3)],
        "scatter_add": [_call(x, 1, index, _normal(3, 2, 5))],
        "scatter_reduce": [
            _call(x, 1, index, _normal(3, 2, 5), how, include_self=includes)
            for how in ("sum", "prod", "mean", "amax", "amin")
            for includes in (True, False)
        ],
        "where": [_call(x > 0, x, row)],
        "clamp.default": [_call(x, -1, 2), _call(x, None, 0.5)],
        "clamp.Tensor": [_call(x, row, row + 2), _call(x, row)],
        "atan2.out": [_call(x, row, out=torch.zeros_like(x))],
        "div.Scalar_mode": [_call(x, 2, rounding_mode=mode) for mode in (None, "floor", "trunc")],
        "div.Tensor_mode": [_call(x, row.abs() + 1, rounding_mode=mode) for mode in (None, "floor", "trunc")],
    }


@cache
def _table():
    """The calls by the name of an overload or of all an operator's core overloads."""
    torch.manual_seed(0)
    families = _backward_calls() | _layer_calls() | _tensor_calls()
    return {name: calls for names, calls in families.items() for name in names.split()}


def _runs(op, call):
    """Whether PyTorch takes the call, and its backward pass if it has one."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)
    try:
        live = [y for y in pytree.tree_leaves(op(*args, **kwargs)) if getattr(y, "requires_grad", False)]
        torch.autograd.backward(live, [torch.ones_like(y) for y in live])
    except RuntimeError:
        return False
    return True


def _with_floats(convert, call):
    return pytree.tree_map_only(torch.Tensor, lambda x: convert(x) if x.is_floating_point() else x, call)


def core_calls(op):
    """Yields a function with its arguments: on floats, with gradients if it has them, on integers and on booleans."""
    packet, table = op.overloadpacket.__name__, _table()
    torch.manual_seed(0)
    calls = table.get(op.__name__) or table.get(packet) or list(_elementwise(op))
    function = partial(_WRAPPERS[packet], op) if packet in _WRAPPERS else op
    for call in () if packet.startswith("bitwise") else calls:
        tracked = _with_floats(lambda x: x.clone().requires_grad_(), call)
        yield function, *(tracked if _runs(op, tracked) else call)
    for convert in (lambda x: (x * 3).long(), lambda x: x > 0):
        call = _with_floats(convert, calls[0])
        if _runs(op, call):
            yield function, *call
