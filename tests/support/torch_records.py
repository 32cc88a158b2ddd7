"""Judges the PyTorch front end on the OpInfo and ModuleInfo records that come with PyTorch.

A record gets the worst verdict of its samples. Each sample is compared in value, in gradient under a random upstream
gradient, and in the operands and buffers that it changes.
"""

import copy
import fnmatch
import itertools
import warnings
from functools import cache, partial
from unittest import mock

import numpy as np
import torch
from symbolic import admitted_shapes
from torch.utils import _pytree as pytree
from torch_core_records import core, core_calls

import gradkiln as gk
from gradkiln.graph.concrete import concrete_copies
from gradkiln.graph.interpreter import evaluate
from gradkiln.jit import cache as jit_cache
from gradkiln.jit.function import Specialization
from gradkiln.runtime.program import Program
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.runtime.storage import Storage

# From best to worst. A record is "refused" by an error of ours, and "crashes" with any other.
VERDICTS = ("agrees", "host call", "refused", "crashes", "wrong")
TOLERANCE = 1e-4
# The operator records that are not counted, as patterns. Many belong to a family without having its name.
OUTSIDE = {
    "sparse": "sparse.* to_sparse",
    "complex": "complex polar cdouble cfloat chalf view_as_complex",
    "linalg": (
        "linalg.* cholesky* geqrf logdet lu lu_solve lu_unpack matrix_exp norm.nuc ormqr pca_lowrank pinverse qr svd "
        "svd_lowrank triangular_solve"
    ),
    "fft": "fft.* stft",
}
# These return memory that is not initialised, so only shapes and types can be compared.
_UNINITIALISED = "empty* new_empty*"
# PyTorch's own gradient of these disagrees with finite differences, so only their values are compared.
_FAILS_GRADCHECK = ("as_strided_scatter",)


def _matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


@cache
def float32_operators():
    from torch.testing._internal import common_methods_invocations as source

    # The records of random operators seed PyTorch inside the call, which would hide that they draw.
    source.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    records = {f"{x.name}.{x.variant_test_name}".rstrip("."): x for x in source.op_db}
    return {name: x for name, x in records.items() if x.supports_dtype(torch.float32, "cpu")}


@cache
def operators():
    return {name: x for name, x in float32_operators().items() if not _matches(name, " ".join(OUTSIDE.values()))}


@cache
def modules():
    from torch.testing._internal.common_modules import module_db

    return {x.name: x for x in module_db}


SUITES = {"core": core, "operators": operators, "modules": modules}


class Case(torch.nn.Module):
    """A call with its arguments. Float tensors are parameters if they require gradients, and others are its batch."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        leaves, self.structure = pytree.tree_flatten((args, kwargs))
        tensors = {n: x for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        self.function, self.constants = function, [None if n in tensors else x for n, x in enumerate(leaves)]
        # A sample that is a part of a larger tensor is taken from that tensor inside the call.
        self.parts = {n: (x.shape, x.stride(), x.storage_offset()) for n, x in tensors.items() if _is_part(x)}
        tensors |= {n: _whole(tensors[n]) for n in self.parts}
        self.trained = torch.nn.ParameterDict({str(n): _copy(x) for n, x in tensors.items() if x.requires_grad})
        self.batch = {n: _copy(x) for n, x in tensors.items() if not x.requires_grad}

    def forward(self, batch):
        given = batch | {int(n): x for n, x in self.trained.items()}
        given |= {n: given[n].as_strided(*layout) for n, layout in self.parts.items()}
        args, kwargs = pytree.tree_unflatten([given.get(n, x) for n, x in enumerate(self.constants)], self.structure)
        return pytree.tree_leaves(self.function(*args, **kwargs))


def _is_part(tensor):
    return (
        tensor.layout == torch.strided and tensor.requires_grad and tensor.untyped_storage().nbytes() != tensor.nbytes
    )


def _whole(part):
    return torch.empty(0, dtype=part.dtype).set_(part.untyped_storage()).requires_grad_()


def _copy(tensor):
    """Returns a copy with the same strides and offset."""
    if tensor.layout != torch.strided or tensor.is_conj():
        return tensor.detach().clone()
    memory = tensor.untyped_storage().clone()
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _operator_cases(record):
    differentiable = record.supports_autograd and torch.float32 in record.supported_backward_dtypes("cpu")
    differentiable = differentiable and record.name not in _FAILS_GRADCHECK
    for sample in record.sample_inputs("cpu", torch.float32, requires_grad=differentiable):
        yield partial(Case, record.op, (sample.input, *sample.args), sample.kwargs)


def _core_cases(op):
    return (partial(Case, *call) for call in core_calls(op))


def _module_cases(record):
    def case(sample, training):
        made, given = sample.constructor_input, sample.forward_input
        module = record.module_cls(*made.args, **made.kwargs).float().train(training)
        if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
            module(*given.args, **given.kwargs)
        return Case(module, given.args, given.kwargs)

    for training in (True, False) if record.train_and_eval_differ else (True,):
        inputs = record.module_inputs_func(
            record, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        yield from (partial(case, sample, training) for sample in inputs if sample.forward_input is not None)


class _Interpreted(Program):
    """Runs a traced graph in NumPy, in place of compiling it."""

    def __init__(self, graph, inputs, states, *others):
        self._graph, self._inputs, self._states, self._executable = graph, inputs, dict(states), None

    def versions_read(self, phase):
        return []

    def sizes(self, symbols):
        return RunSizes(dict(zip(self._graph.scope.symbols, symbols, strict=True)), {}, ())

    def _evaluate(self, nodes, given):
        if not self._symbols:
            return evaluate(nodes, given)
        copies = concrete_copies([*nodes, *given], self.sizes(self._symbols).of)
        return evaluate([copies[x] for x in nodes], {copies[x]: array for x, array in given.items()})

    def run(self, values=(), phase=0, symbols=()):
        if not phase:
            self._values = {x: np.array(v) for x, v in zip(self._inputs, values, strict=True)}
            self._values |= {x: storage.array.copy() for x, storage in self._states.items()}
            self._symbols = symbols
            for check in self._graph.checks:
                failed, culprit = self._evaluate([check.failed, check.culprit], self._values)
                if failed:
                    raise check.make_error(int(culprit))
        results = self._graph.phases[phase]
        arrays = self._evaluate(results.roots, {x: storage.array for x, storage in self._states.items()} | self._values)
        for node, array in zip(results.writes, arrays[len(results.outputs) :], strict=True):
            self._states[node].write(array)
        return [Storage.wrap(np.array(x, order="C")) for x in arrays[: len(results.outputs)]]


def in_numpy():
    """Inside this context, trainers and compiled functions run their graphs in the interpreter."""
    return mock.patch.object(jit_cache, "Program", _Interpreted)


def _loss(anchor, case, batch, upstreams):
    results = case(batch)
    return anchor + sum((_real(results[n]) * dy).sum() for n, dy in upstreams.items()), results


def _real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _in_pytorch(case, upstreams=None):
    """Returns everything that a call decides, by name, and the upstream gradients."""
    results = case(case.batch)
    if upstreams is None:
        live = {n: x for n, x in enumerate(results) if isinstance(x, torch.Tensor) and x.requires_grad}
        upstreams = {n: torch.randn_like(_real(x), memory_format=torch.contiguous_format) for n, x in live.items()}
    if upstreams:
        torch.autograd.backward(
            [_real(results[n]) for n in upstreams], [dy.to(_real(results[n])) for n, dy in upstreams.items()]
        )
    return _effects(case, results), upstreams


def _in_gradkiln(case, upstreams):
    if not upstreams:
        return _effects(case, gk.compile(case)(case.batch))
    # A trainer refuses a loss that reaches no parameter, as that of `sign` does not.
    anchor = torch.zeros((), requires_grad=True)
    trainer = gk.Trainer(case, partial(_loss, anchor), torch.optim.SGD([anchor, *case.parameters()]))
    _, results = trainer.forward(case.batch, upstreams)
    trainer.backward()
    return _effects(case, results)


def _effects(case, results):
    named = {f"result {n}": x for n, x in enumerate(results)} | {f"operand {n}": x for n, x in case.batch.items()}
    for name, parameter in case.named_parameters():
        named[f"gradient of {name}"] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return named | case.state_dict()


def _error(got, expected):
    """The largest difference as a share of the largest magnitude, or of 1. It is infinite for another kind of value."""
    if not (isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor)):
        return 0 if type(got) is type(expected) and got == expected else np.inf
    if got.shape != expected.shape:
        return np.inf
    got, expected = (_real(x.detach().to_dense()).double() for x in (got, expected))
    finite = expected.isfinite()
    if not torch.equal(got[~finite].nan_to_num(0.5), expected[~finite].nan_to_num(0.5)):
        return np.inf
    differences = (got - expected)[finite].abs().nan_to_num(np.inf)
    return float(differences.max() / expected[finite].abs().max().clamp(min=1)) if finite.any() else 0


def _fresh(make):
    torch.manual_seed(0)  # Every copy of a module gets the same weights.
    return make()


def _is_near_float64(make, upstreams, name, got, expected):
    """Whether `got` is within four times the error that PyTorch itself makes in float32."""
    case = _fresh(make).double()
    case.batch = {n: x.double() if x.is_floating_point() else x for n, x in case.batch.items()}
    try:
        exact = _in_pytorch(case, upstreams)[0][name]
    except RuntimeError:
        return False
    own_error = _error(expected, exact)
    return TOLERANCE < own_error < np.inf and _error(got, exact) <= 4 * own_error


def compare(make, compares_values=True):
    """Returns a sample's verdict and its cause, or None if PyTorch itself rejects the sample."""
    try:
        twin, state = _fresh(make), torch.get_rng_state()
        twin(twin.batch)
        # Random draws differ from PyTorch's, so only their shapes and types are compared here.
        compares_values = compares_values and torch.equal(state, torch.get_rng_state())
        expected, upstreams = _in_pytorch(_fresh(make))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = _in_gradkiln(_fresh(make), upstreams)
    if got.keys() != expected.keys():
        return "wrong", f"it gives {list(got)}"
    for name, value in expected.items():
        if getattr(got[name], "dtype", None) != getattr(value, "dtype", None):
            return "wrong", f"{name} has the type {got[name].dtype}, not {value.dtype}"
        if getattr(got[name], "shape", None) != getattr(value, "shape", None):
            return "wrong", f"{name} has the shape {tuple(got[name].shape)}, not {tuple(value.shape)}"
        error = _error(got[name], value) if compares_values else 0
        if error > TOLERANCE and not _is_near_float64(make, upstreams, name, got[name], value):
            return "wrong", f"{name} is off by {error:.2g}"
    lacking = [str(x.message).split()[5].rstrip(",") for x in caught if "has no kernel" in str(x.message)]
    return ("host call", ", ".join(lacking)) if lacking else ("agrees", "")


def compare_in_numpy(make):
    """Returns the verdict on one case, with its cause."""
    with in_numpy():
        return compare(make)


def cases_of(suite, name, limit=None):
    """Returns up to `limit` of a record's samples, each as its number and a function that makes its `Case`."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    record = SUITES[suite]()[name]
    cases = list(
        enumerate({"core": _core_cases, "operators": _operator_cases, "modules": _module_cases}[suite](record))
    )
    return cases[:: -(-len(cases) // limit) or 1] if limit else cases


def judge(suite, name, limit=None, interpret=False):
    """Returns a record's verdict, and what caused it."""
    cases, found = cases_of(suite, name, limit), []
    with mock.patch.object(jit_cache, "Program", _Interpreted if interpret else Program):
        for number, make in cases:
            try:
                outcome = compare(make, not _matches(name, _UNINITIALISED))
            except Exception as error:
                verdict = "refused" if isinstance(error, gk.Error) else "crashes"
                outcome = verdict, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
            if outcome is not None:
                found.append((outcome[0], outcome[1] and f"sample {number}: {outcome[1]}"))
    return max(found, key=lambda x: VERDICTS.index(x[0]), default=("refused", "PyTorch runs none of its samples"))


def compare_at_other_sizes(make, compares_values=True):
    """Compiles a sample with `dynamic=True`, and compares it with PyTorch at sizes that its guards admit, 1 included.

    Returns the number of run-time sizes that the trace has kept, or None if the sample cannot be compiled at all.
    """
    case = _fresh(make)
    if case.parts:
        return None
    batch = case.batch | {int(n): x.detach() for n, x in case.trained.items()}
    case.trained.clear()
    twin, state = copy.deepcopy(case) if isinstance(case.function, torch.nn.Module) else case, torch.get_rng_state()
    with in_numpy(), torch.no_grad(), mock.patch.object(jit_cache, "Specialization", wraps=Specialization) as made:
        try:
            twin(copy.deepcopy(batch))
            compiled = gk.compile(case, dynamic=True)
            compares_values = compares_values and torch.equal(state, torch.get_rng_state())
            compiled(copy.deepcopy(batch))
        except Exception:
            return None
        shapes = made.call_args.kwargs["shapes"]
        for sizes in itertools.islice(
            admitted_shapes(shapes, np.random.default_rng(0)), 3 * bool(shapes.scope.symbols)
        ):
            other = {n: _resized(x, shape) for (n, x), shape in zip(batch.items(), sizes, strict=True)}
            try:
                expected = twin(copy.deepcopy(other))
            except (RuntimeError, ValueError, IndexError, AssertionError):  # An index may now be out of range.
                continue
            try:
                results = compiled(other)
            except gk.Error as error:
                if "offsets that start at 0, never fall" not in str(error):
                    raise
                continue  # Repeated offsets fall, which PyTorch does not check.
            for ours, theirs in zip(results, expected, strict=True):
                assert getattr(ours, "shape", None) == getattr(theirs, "shape", None), sizes
                assert not compares_values or _error(ours, theirs) <= 10 * TOLERANCE, sizes
    return len(shapes.scope.symbols)


def _resized(tensor, shape):
    """Repeat or cut a tensor along each axis. The shape of a complex one ends in a 2, which this ignores."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=False)):
        tensor = tensor if old == new else tensor.index_select(axis, torch.arange(new) % old)
    # PyTorch leaves the order of ties open.
    return tensor * (1 - torch.rand(tensor.shape) / 100) if tensor.dtype == torch.float32 else tensor


def judge_sizes(suite, name, limit=None):
    """Returns the result of `compare_at_other_sizes` for each sample."""
    return [
        compare_at_other_sizes(make, not _matches(name, _UNINITIALISED)) for _, make in cases_of(suite, name, limit)
    ]
