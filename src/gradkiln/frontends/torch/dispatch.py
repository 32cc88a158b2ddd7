"""Lowers one call of an ATen operator.

The first of these that applies is used: a rule of ours, PyTorch's own definition in terms of other operators, a
decomposition from PyTorch's table, and a host call. An in-place or `out=` operator is its functional form and a write.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch._decomp import decomposition_table

from gradkiln._errors import DTypeError, ShapeError, UsageError
from gradkiln.frontends.torch import autocast, concrete, rules as rules, schemas
from gradkiln.frontends.torch.concrete import DataDependenceError
from gradkiln.frontends.torch.definitions import DEFINITIONS, DYNAMIC_DEFINITIONS
from gradkiln.frontends.torch.host_operators import fixed_layouts, lower_to_host, name_of
from gradkiln.frontends.torch.keys import OwnKeys, last_reseeding, require_repeatable
from gradkiln.frontends.torch.layouts import Layout, items_of, map_nested, result_device, result_layouts
from gradkiln.frontends.torch.registry import Rule, rule_for
from gradkiln.frontends.torch.results import conformed
from gradkiln.frontends.torch.sizes.calls import ExactCall, dynamic_call, has_dynamic_sizes, host_layouts, pin_sizes
from gradkiln.frontends.torch.sizes.copies import AssumedCopies
from gradkiln.frontends.torch.strided import StrideReads, strided_view
from gradkiln.frontends.torch.symints.nodes import from_symbolic
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.ops.constants import given_constant
from gradkiln.sizes.scope import has_symbols, pin_all
from gradkiln.tensors.context import active
from gradkiln.tensors.tensor import Tensor, apply
from gradkiln.tensors.torch_memory import array_of, our_dtype, require_supported_device, torch_view

aten = torch.ops.aten

# These keywords say where or how memory is allocated, which the compiler decides.
_PLACEMENT = frozenset(["device", "layout", "memory_format", "non_blocking", "pin_memory", "generator"])
# These operators take strides and, as their last positional argument, an offset.
_ADDRESSING = frozenset([aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter])


class Operands(Protocol):
    """What `Dispatcher` needs of the tracer."""

    def value_of(self, tensor: torch.Tensor) -> TracedValue: ...

    def intercepting(self) -> AbstractContextManager[Any]:
        """Return a context in which PyTorch's operators come to the dispatcher again."""

    def report_host_call(self, called: str, lacking: str) -> None: ...


class Dispatcher:
    def __init__(self, tracer: Operands) -> None:
        self._tracer = tracer
        # The operators that are being decomposed, outermost first.
        self._outer: list[Any] = []
        self.stride_reads, self.copies = StrideReads(), AssumedCopies()

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(args[0], TracedTensor):
            return _constant(args[0])  # This is how `torch.tensor` hands over what it has made.
        _require_dense(kwargs)
        if op.overloadpacket in _ADDRESSING and not self._outer:
            self._note_stride_read(op, args, kwargs)
        if op is aten.copy_.default and _is_complex(args):  # Its functional form has no gradient in PyTorch.
            source = self(aten.to.dtype, [args[1], args[0].dtype], {})
            self._tracer.value_of(args[0]).tensor.copy_(self._tracer.value_of(source).tensor)
            return args[0]
        if schemas.written_by(op) and (rule_for(op) is None or schemas.outputs_of(op)):
            functional = schemas.functional_form(op)
            if functional is not None:
                return self._write(op, functional, args, kwargs)
        with _keys_from(next(iter(items_of(torch.Generator, (args, kwargs))), None)):
            for attempt in (self._by_rule, self._by_definition, self._by_values, self._by_strides, self._by_table):
                if (result := attempt(op, args, kwargs)) is not NotImplemented:
                    return result
            return self._on_host(op, args, kwargs)

    def _note_stride_read(self, op: Any, args: Any, kwargs: Any) -> None:
        root = self._tracer.value_of(args[0]).root
        pin_all(root.layout.numbers)
        self.stride_reads.strides.add(root)
        if schemas.with_defaults(op, args, kwargs)[0][-1] is not None:
            self.stride_reads.offsets.add(root)

    # Writes

    def _write(self, op: Any, functional: Any, args: Any, kwargs: Any) -> Any:
        names = schemas.outputs_of(op)
        written = [kwargs[name] for name in names] or args[:1]
        kwargs = {name: value for name, value in kwargs.items() if name not in names}
        targets = items_of(torch.Tensor, written)
        # Sums and functions that create a tensor compute in the type of their output.
        if names and schemas.takes_keyword(functional, "dtype") and kwargs.get("dtype") is None:
            kwargs["dtype"] = targets[0].dtype
        # The functional form may lack a default that this form has, as for the probability of `bernoulli_`.
        args = schemas.with_defaults(op, args, kwargs)[0][: max(len(args), schemas.required_count(functional))]
        results = items_of(torch.Tensor, self(functional, args, kwargs))
        for target, result in zip(targets, results, strict=True):
            if torch.Tag.inplace_view in op.tags or (names and target.shape != result.shape):
                if not isinstance(target, TracedTensor):
                    raise UsageError(f"{op} changes the shape of a buffer or parameter, which a compiled step cannot.")
                target.become(self._tracer.value_of(result))
            else:
                self._assign(target, result)
        return None if not op._schema.returns else written[0] if len(written) == 1 else tuple(written)

    def _assign(self, target: torch.Tensor, result: torch.Tensor) -> None:
        if target.shape != result.shape:
            shapes = tuple(result.shape), tuple(target.shape)
            raise ShapeError("an in-place result of shape {} does not fit a tensor of shape {}.".format(*shapes))
        if not torch.can_cast(result.dtype, target.dtype):
            raise DTypeError(f"an in-place result of type {result.dtype} does not fit a tensor of {target.dtype}.")
        if target.is_complex() != result.is_complex():
            result = self(aten._to_copy.default, [result], {"dtype": target.dtype})
        self._tracer.value_of(target).tensor.copy_(self._tracer.value_of(result).tensor)

    # The ways to lower an operator. Each returns NotImplemented if it does not apply.

    def _by_rule(self, op: Any, args: Any, kwargs: Any) -> Any:
        rule = rule_for(op)
        if rule is None or schemas.outputs_of(op) or _is_complex((args, kwargs)):
            return NotImplemented
        if dtype := autocast.operand_type(op):
            args = map_nested(partial(self._autocast, dtype), args)
        call = _call_of(op, args, kwargs) if rule.uses_meta else ExactCall(None)
        if _is_complex(call.layouts):
            return NotImplemented
        found = self._call_rule(rule, *schemas.with_defaults(op, args, kwargs), call)
        if found is NotImplemented or not op._schema.returns:
            return found if found is NotImplemented else None
        if schemas.written_by(op) == [0]:
            return args[0]
        operands = [self._tracer.value_of(x) for x in items_of(torch.Tensor, args)]
        if (layouts := call.layouts_for(found)) is None:
            device = result_device(args, kwargs)
            layouts = map_nested(lambda x: TracedValue.dense(x, device).layout if isinstance(x, Tensor) else x, found)
        return conformed(op, found, layouts, operands)

    def _autocast(self, dtype: torch.dtype, x: Any) -> Any:
        is_cast = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype not in (dtype, torch.float64)
        return self(aten._to_copy.default, [x], {"dtype": dtype}) if is_cast else x

    def _call_rule(self, rule: Rule, args: Any, kwargs: Any, call: ExactCall) -> Any:
        def ours(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return self._tracer.value_of(value).tensor
            return our_dtype(value) if isinstance(value, torch.dtype) else from_symbolic(value)

        named = {name: map_nested(ours, value) for name, value in kwargs.items() if name not in _PLACEMENT}
        if rule.takes_result:
            named["result"] = call.result_specs()
        return rule.lower(*map_nested(ours, args), **named)

    def _by_definition(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op in DEFINITIONS:
            return self._decomposed(op, DEFINITIONS[op], args, kwargs)
        if op in DYNAMIC_DEFINITIONS and has_dynamic_sizes(args):
            return self._decomposed(op, DYNAMIC_DEFINITIONS[op], args, kwargs)
        if not schemas.is_composite(op):
            return NotImplemented
        call = partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
        try:
            result = self._decomposed(op, call, args, kwargs)
        except DataDependenceError as error:
            # Some operators read values only to check them or to skip work, and have results of a fixed shape.
            if schemas.written_by(op) or op.is_view or not _has_tensor_results(op, args, kwargs):
                raise error from None
            return self._on_host(op, args, kwargs)
        if op.is_view and has_symbols():
            self.copies.note(op, args[0], kwargs, result)
        return result

    def _by_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator like `nonzero` or `item` at once, if the values of its operands are known."""
        if not schemas.depends_on_data(op):
            return NotImplemented
        gives_number = torch.Tag.data_dependent_output in op.tags
        if not gives_number and _has_tensor_results(op, args, kwargs):
            return NotImplemented
        problem = concrete.BRANCH if gives_number else concrete.SHAPE

        def known(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            if x.requires_grad and torch.is_grad_enabled() and not gives_number:
                raise DataDependenceError(problem)
            return torch_view(concrete.concrete(self._tracer.value_of(x).tensor, problem), x.dtype).to(x.device)

        pin_sizes((args, kwargs))
        results = op(*map_nested(known, args), **map_nested(known, kwargs))
        return map_nested(lambda x: _constant(x) if isinstance(x, torch.Tensor) else x, results)

    def _by_strides(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not op.is_view or (hasattr(op, "impl_aten") and has_symbols() and not _is_complex(args)):
            return NotImplemented
        pin_sizes((args, kwargs))
        base = self._tracer.value_of(args[0])
        if op.overloadpacket is aten.as_strided:  # Its meta kernel would refuse to reach outside the operand.
            _, shape, strides, offset = schemas.with_defaults(op, args, kwargs)[0]
            offset = base.layout.offset if offset is None else offset
            layouts = base.layout._replace(shape=tuple(shape), strides=tuple(strides), offset=offset, is_view=True)
        else:
            layouts = result_layouts(op, args, kwargs)
        if not all(x.is_view and x.real.dtype == base.layout.real.dtype for x in items_of(Layout, layouts)):
            return NotImplemented

        def view(layout: Layout) -> TracedTensor:
            tensor = strided_view(base, layout, may_leave=op.overloadpacket is aten.as_strided)
            return TracedTensor(TracedValue(tensor.detach() if op is aten.detach.default else tensor, layout, base))

        return map_nested(view, layouts)

    def _by_table(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A primitive of PyTorch's decompositions is itself defined by ATen's operators, which check the arguments.
        if hasattr(op, "impl_aten") and op not in self._outer:
            return self._decomposed(op, op.impl_aten, args, kwargs)
        function = decomposition_table.get(op)
        if function is None or op in self._outer or schemas.written_by(op) or _is_complex((args, kwargs)):
            return NotImplemented
        call, checks = _call_of(op, args, kwargs), active().checks
        if _is_complex(call.layouts):
            return NotImplemented
        count = len(checks)
        try:
            with autocast.set_to(autocast.OFF):
                found = self._decomposed(op, function, args, kwargs)
        except (DataDependenceError, NotImplementedError):
            del checks[count:]
            return NotImplemented
        if found is NotImplemented:
            return found
        operands = [self._tracer.value_of(x) for x in items_of(torch.Tensor, args)]
        results = map_nested(lambda x: self._tracer.value_of(x).tensor if isinstance(x, torch.Tensor) else x, found)
        return conformed(op, results, call.layouts_for(results), operands)

    def _decomposed(self, op: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._outer.append(op)
        try:
            with self._tracer.intercepting():
                return function(*args, **kwargs)
        finally:
            self._outer.pop()

    def _on_host(self, op: Any, args: Any, kwargs: Any) -> Any:
        layouts = (
            host_layouts(op, args, kwargs) if has_dynamic_sizes((args, kwargs)) else fixed_layouts(op, args, kwargs)
        )
        self._tracer.report_host_call(name_of(self._outer[0] if self._outer else op), name_of(op))
        return lower_to_host(op, args, kwargs, layouts, self._tracer.value_of)


def _is_complex(nested: Any) -> bool:
    kinds = (torch.Tensor, Layout, torch.dtype, complex)
    return any(type(x) is complex or getattr(x, "dtype", x).is_complex for x in items_of(kinds, nested))


def _require_dense(kwargs: dict[str, Any]) -> None:
    if kwargs.get("device") is not None:
        require_supported_device(torch.device(kwargs["device"]))
    if kwargs.get("layout") not in (None, torch.strided):
        raise DTypeError(
            f"gradkiln has only dense tensors, but the code asks for one of the layout {kwargs['layout']}."
        )


@contextmanager
def _keys_from(source: torch.Generator | None) -> Iterator[None]:
    trace = active()
    outer, draws = trace.generator, trace.draws
    if source is not None:
        trace.generator = OwnKeys(source, is_seeded=last_reseeding(trace, source) == "manual_seed")
    try:
        yield
        # The operators of a decomposition are not told the generator, so the one that was given it checks.
        if trace.draws > draws and (source is not None or not isinstance(outer, OwnKeys)):
            require_repeatable(trace, torch.default_generator if source is None else source)
    finally:
        trace.generator = outer


def _constant(tensor: torch.Tensor) -> TracedTensor:
    array = array_of(tensor)
    ours = apply(lambda: given_constant(array), widen=False)
    return TracedTensor(TracedValue(ours, Layout.dense(ours.shape[: tensor.ndim], tensor.dtype, tensor.device)))


def _call_of(op: Any, args: Any, kwargs: Any) -> ExactCall:
    try:
        return dynamic_call(op, args, kwargs) or ExactCall(result_layouts(op, args, kwargs))
    except (RuntimeError, ValueError):
        if op is not aten.view.default:
            raise
    pin_sizes((args, kwargs))
    # A meta kernel may give other strides than the CPU's, as for attention. Our views work whatever the strides are.
    shape = result_layouts(aten.reshape.default, args, kwargs).shape
    return ExactCall(Layout.dense(shape, args[0].dtype, args[0].device)._replace(is_view=True, offset=-1))


def _has_tensor_results(op: Any, args: Any, kwargs: Any) -> bool:
    """Return whether the operator returns tensors whose shapes are known without the operands' values."""
    try:
        return bool(items_of(Layout, _call_of(op, args, kwargs).layouts))
    except (RuntimeError, NotImplementedError):
        return False
