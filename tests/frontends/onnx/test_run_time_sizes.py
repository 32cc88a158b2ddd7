"""A loaded model keeps the sizes that vary symbolic, and gives ONNX Runtime's results at each of them."""

import copy
import itertools
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx_node_cases import cases_of, families, listed_as_passing
from oracle import agree, gpu, normal, sample
from symbolic import Traced, resized, trace_dynamic
from torch import nn as tn

import gradkiln as gk
from gradkiln import optim
from gradkiln.frontends.onnx.inputs import SpecialisedArray
from gradkiln.frontends.onnx.proto.data_types import to_array
from gradkiln.graph.node import ancestors
from gradkiln.ops.attention import Attention
from gradkiln.sizes.shapes import SymbolicShapes
from tests.frontends.onnx.test_loading import model_of
from tests.frontends.onnx.test_models import Tagger, exported
from tests.frontends.onnx.test_patterns import Applied


def check(path, shapes, axes, guards=()):
    """Trace once at the first shape, with exactly these guards. Check it at all, and return its nodes."""
    model, session = gk.onnx.load(path), onnxruntime.InferenceSession(path)
    traced = trace_dynamic(lambda x: model(x)[0], [normal(*shapes[0])], axes)
    assert list(map(str, traced.shapes.guards)) == list(guards)
    for shape in shapes:
        x = normal(*shape)
        agree(traced.run([x])[0], session.run(None, {model.input_names[0]: x})[0], what=str(shape))
    return ancestors(traced.results[:1])


def written(tmp_path, body, signature="(float[b, t, 4] x) => (float[] y)"):
    """Save a graph that can use the shape `s`, its first two sizes `b` and `t`, and some small constants."""
    numbers = {"minus": -1, "zero": 0, "one": 1, "two": 2, "three": 3, "end": 2**63 - 1}
    arrays = {name: np.int64([number]) for name, number in numbers.items()} | {"half": np.float32([0.5])}
    lines = ["s = Shape(x)", "b = Gather(s, zero)", "t = Slice(s, one, two)", *body.split(";")]
    model = model_of(f"g {signature} {{ {' '.join(lines)} }}", arrays | {"third": np.float32([3])})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


FIRST_STEPS = "y = Slice(x, zero, n, one)"
IDIOMS = {
    "reshape": ("n = Mul(b, t); z = Concat<axis=0>(n, minus); y = Reshape(x, z)", []),
    "expand": (
        "z = Concat<axis=0>(b, minus, t, minus); e = Equal(z, minus); w = Where(e, one, z);"
        "u = Unsqueeze(x, two); y = Expand(u, w)",
        [],
    ),
    "comparison with 1": ("e = Equal(s, one); w = Where(e, one, s); c = ConstantOfShape(w); y = Add(x, c)", []),
    "size as data": ("f = Cast<to=1>(t); r = Sqrt(f); g = Less(t, three); y = Where(g, r, x)", []),
    "positions": (
        "n = Squeeze(t); a = Squeeze(zero); d = Squeeze(one); r = Range(a, n, d); f = Cast<to=1>(r);"
        "u = Unsqueeze(f, one); y = Add(x, u)",
        [],
    ),
    "last step": ("n = Sub(t, one); y = Slice(x, n, end, one)", []),
    "product": ("n = ReduceProd(s); y = Reshape(x, n)", []),
    "quotient": (f"m = Add(t, one); n = Div(m, two); {FIRST_STEPS}", []),
    "padding to a multiple": (
        "r = Mod(t, three); n = Sub(three, r); p = Concat<axis=0>(zero, zero, zero, zero, n, zero); y = Pad(x, p)",
        [],
    ),
    "ceiling": (
        f"f = Cast<to=1>(t); q = Div(f, third); c = Ceil(q); n = Cast<to=7>(c); {FIRST_STEPS}",
        ["s1 <= 8388607"],
    ),
    "limit": (f"m = Mul(three, three); n = Min(t, m); {FIRST_STEPS}", ["s1 <= 9"]),
    "loop": (
        "n = Squeeze(t); y = Loop(n, , x) <body = step (int64 i, bool c, float[] a) => (bool k, float[] z)"
        "{ k = Identity(c) z = Mul(a, half) }>",
        [],
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_arithmetic_on_shapes_leaves_only_the_guards_that_it_needs(name, tmp_path):
    body, guards = IDIOMS[name]
    check(written(tmp_path, body), [(1, 1, 4), (3, 8, 4), (2, 3, 4)], "bt.", guards)


def test_a_branch_on_a_size_is_guarded(tmp_path):
    sides = "then_branch = a () => (float[] p) { p = Neg(x) }, else_branch = c () => (float[] q) { q = Identity(x) }"
    check(written(tmp_path, f"g = Less(two, t); y = If(g) <{sides}>"), [(2, 5, 4), (1, 3, 4)], "bt.", ["s1 >= 3"])


def test_inexact_arithmetic_on_a_size_makes_it_a_constant(tmp_path):
    path = written(tmp_path, f"f = Cast<to=1>(t); r = Sqrt(f); n = Cast<to=7>(r); {FIRST_STEPS}")
    check(path, [(2, 10, 4), (5, 10, 4)], "bt.")
    assert trace_dynamic(lambda x: gk.onnx.load(path)(x)[0], [normal(2, 10, 4)], "bt.").shapes.shapes[0][1:] == (10, 4)


@pytest.mark.parametrize("traced_batch", [2, 3])
def test_a_file_of_fixed_batch_takes_a_run_time_batch(traced_batch, tmp_path):
    path = written(
        tmp_path, "z = Concat<axis=0>(two, t, two, two); y = Reshape(x, z)", "(float[2, t, 4] x) => (float[] y)"
    )
    model = gk.onnx.load(path)
    traced = trace_dynamic(lambda x: model(x)[0], [normal(traced_batch, 5, 4)], "bt.")
    for batch, length in ((1, 2), (2, 1), (7, 3)):
        x = normal(batch, length, 4)
        agree(traced.run([x])[0], x.reshape(batch, length, 2, 2))


STORED = torch.ones(1, 1, 16, 16, dtype=torch.bool).tril()
MASKS = {
    "triangle": (lambda s, n: s + torch.full((n, n), -math.inf).triu(1), True),
    "positions": (lambda s, n: s.masked_fill(torch.arange(n) > torch.arange(n)[:, None], -1e9), True),
    "stored": (lambda s, n: torch.where(STORED[:, :, :n, :n], s, -1e4), True),
    "one step ahead": (lambda s, n: s + torch.full((n, n), -math.inf).triu(2), False),
    "stored row": (lambda s, n: torch.where(STORED[:, :, :1, :n], s, -1e4), False),
    "backwards": (lambda s, n: s.masked_fill(torch.arange(n) < torch.arange(n)[:, None], -1e9), False),
}


def attending(masking):
    def forward(x):
        heads = tn.functional.layer_norm(x, (8,)).view(*x.shape[:2], 2, -1).transpose(1, 2)
        scores = heads @ heads.transpose(2, 3) / heads.shape[-1] ** 0.5
        return tn.functional.gelu(masking(scores, x.shape[1]).softmax(-1) @ heads).transpose(1, 2).flatten(2)

    return Applied(forward)


SEQUENCES = {"in0": {0: "batch", 1: "length"}}


@pytest.mark.parametrize("name", MASKS)
def test_patterns_and_causal_masks_are_recognised_at_run_time_lengths(name, tmp_path):
    (masking, is_causal), path = MASKS[name], tmp_path / "model.onnx"
    exported(attending(masking), path, normal(2, 5, 8), opset=14, dynamic_axes=SEQUENCES)
    nodes = check(path, [(3, 2, 8), (1, 1, 8), (2, 16, 8)], "bt.", ["s1 <= 16"] * name.startswith("stored"))
    assert {"variance", "gelu"} <= {node.op.name for node in nodes}
    assert [node.op.settings.causal for node in nodes if isinstance(node.op, Attention)] == [is_causal]


class Pyramid(tn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm, self.head = tn.Conv2d(3, 3, 3, 2), tn.InstanceNorm2d(3), tn.Linear(3, 2)

    def forward(self, x):
        coarse = self.norm(self.down(tn.functional.pad(x, (1, 1, 1, 1), "reflect")))
        smooth = tn.functional.interpolate(coarse, x.shape[2:], mode="bilinear")
        blocks = tn.functional.interpolate(coarse, scale_factor=2.0)[:, :, : x.shape[2], : x.shape[3]]
        return self.head(tn.functional.adaptive_avg_pool2d(smooth * x + blocks * x, 1).view(x.size(0), -1))


def test_a_convolutional_network_takes_any_image_size(tmp_path):
    axes = {"in0": {0: "batch", 2: "height", 3: "width"}}
    exported(Pyramid(), tmp_path / "model.onnx", normal(2, 3, 8, 8), dynamic_axes=axes)
    check(tmp_path / "model.onnx", [(2, 3, 8, 8), (1, 3, 5, 12), (3, 3, 9, 2)], "b.hw")


def test_a_recurrent_network_takes_any_length(tmp_path):
    exported(Tagger(), tmp_path / "model.onnx", normal(2, 6, 5), dynamic_axes=SEQUENCES)
    check(tmp_path / "model.onnx", [(1, 1, 5), (3, 7, 5)], "bt.")


@pytest.mark.parametrize("on_gpu", sample([False, True], 2))
def test_a_transformer_trains_on_any_batch_with_one_program(on_gpu, tmp_path):
    theirs = tn.Sequential(tn.Linear(8, 8), attending(MASKS["positions"][0]))
    ours = exported(theirs, tmp_path / "model.onnx", normal(2, 5, 8), opset=14, dynamic_axes=SEQUENCES)
    rule, device = optim.SGD(ours.parameters(), 0.5), gpu() if on_gpu else "cpu"
    trainer = gk.Trainer(ours, lambda m, x: m(x)[0].square().mean(), rule, device=device, dynamic=True)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    for batch, length in [(1, 9), (4, 1), (3, 70)]:
        x = normal(batch, length, 8)
        optimizer.zero_grad()
        (loss := theirs(torch.tensor(x)).square().mean()).backward()
        optimizer.step()
        agree(trainer.step(x), loss)
    agree(ours.get_parameter("0.weight"), theirs[0].weight)
    assert trainer.compilations == 1


# The only input of ConstantOfShape is a shape, so it has no axis that could vary.
NODE_CASES = [case for case in listed_as_passing()[::3] if case[0] != "constantofshape"]


@pytest.mark.parametrize(("family", "name"), sample(NODE_CASES, 25))
def test_a_node_case_with_every_axis_dynamic(family, name):
    if family not in families() or name not in cases_of(family):
        pytest.skip(f"onnx {onnx.__version__} does not have this case")
    case = cases_of(family)[name]
    proto = copy.deepcopy(case.model)
    inputs = [to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in case.data_sets[0][0]]
    for declared in proto.graph.input:
        declared.type.tensor_type.ClearField("shape")
    model = gk.onnx.Backend.prepare(proto)._network
    # A number, or a vector after the first input, may decide a shape, so it is given as a constant.
    given = dict(zip(model.input_names, inputs, strict=True))
    fixed = {key: SpecialisedArray.of(x) for place, (key, x) in enumerate(given.items()) if x.ndim <= (place > 0)}
    varying = {key: x for key, x in given.items() if key not in fixed}

    def function(*tensors):
        return model(**dict(zip(varying, tensors, strict=True)), **fixed)[0]

    traced = trace_dynamic(function, list(varying.values()))
    for shapes in itertools.islice(traced.admitted_shapes(np.random.default_rng(0)), 2):
        arrays = [np.asarray(resized(*each)) for each in zip(varying.values(), shapes, strict=True)]
        exact = Traced(function, [x.dtype for x in arrays], SymbolicShapes.constant(shapes))
        agree(traced.run(arrays)[0], exact.run(arrays)[0], what=str(shapes))
