"""Finds the layouts of an operator's results where its arguments have run-time sizes.

Meta kernels take only plain numbers. So they run at a sample of the sizes, and give the types and the order of the
strides. The shapes come from our rules, and must agree with theirs at that sample.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch

from gradkiln._dtypes import DType, Shape
from gradkiln.frontends.torch import schemas
from gradkiln.frontends.torch.layouts import Layout, ResultSpec, items_of, map_nested, meta_layouts, result_device
from gradkiln.frontends.torch.registry import entry_for
from gradkiln.frontends.torch.sizes.shapes import SHAPES
from gradkiln.frontends.torch.sizes.views import VIEWS
from gradkiln.frontends.torch.symints.nodes import from_symbolic, to_symbolic
from gradkiln.frontends.torch.symints.samples import sampled
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.scope import has_symbols, pin_all
from gradkiln.sizes.symbolic import Symbolic, traced_value
from gradkiln.tensors.torch_memory import our_dtype


def _described(value: Any) -> Any:
    return Layout.of(value) if isinstance(value, torch.Tensor) else from_symbolic(value)


def _numbers_in(described: Any) -> list[Any]:
    parts = (x.numbers if isinstance(x, Layout) else [x] for x in items_of((Layout, Symbolic), described))
    return [number for part in parts for number in part if isinstance(number, Symbolic)]


def has_dynamic_sizes(arguments: Any) -> bool:
    return has_symbols() and bool(_numbers_in(map_nested(_described, arguments)))


def pin_sizes(arguments: Any) -> None:
    """Make constants of the run-time sizes in an operator's arguments, if there are any."""
    if has_symbols():
        pin_all(_numbers_in(map_nested(_described, arguments)))


class ExactCall:
    """A call without run-time sizes, or a view with them. Its `layouts` are exact."""

    def __init__(self, layouts: Any) -> None:
        self.layouts = layouts

    def result_specs(self) -> Any:
        return map_nested(lambda x: ResultSpec.of(x) if isinstance(x, Layout) else x, self.layouts)

    def layouts_for(self, found: Any) -> Any:
        """Return the layouts of the tensors that a rule or a decomposition has computed."""
        return self.layouts


class SampledCall(ExactCall):
    """Its `layouts` are those at a sample of the sizes."""

    def __init__(self, op: Any, described: tuple[Any, Any], device: torch.device) -> None:
        self._op, self._described, self._device = op, described, device
        # Sizes that the operator needs to be equal still differ at the sample, until its rule has compared them.
        self._sample = self._sampled_layouts()
        super().__init__(self._sample or self._layouts_at(traced_value))

    def _layouts_at(self, value_of: Callable[[Any], Any]) -> Any:
        def plain(x: Any) -> Any:
            return x.with_numbers(value_of) if isinstance(x, Layout) else value_of(x)

        args, kwargs = map_nested(plain, self._described)
        return meta_layouts(self._op, args, kwargs, self._device)

    def _sampled_layouts(self) -> Any:
        with suppress(Exception):
            return self._layouts_at(sampled)

    def pin(self) -> NoReturn:
        pin_all(_numbers_in(self._described))
        raise AssertionError("a sampled call has run-time sizes")

    def shape(self) -> Shape:
        function = entry_for(SHAPES, self._op) or self.pin()
        return tuple(function(*schemas.with_defaults(self._op, *self._described)[0]))

    def result_specs(self) -> Any:
        return map_nested(lambda x: _LazySpec(self, x) if isinstance(x, Layout) else x, self.layouts)

    def layouts_for(self, found: Any) -> Any:
        # The rule's guards may have moved the sample.
        if not _agree(found, layouts := self._sample) and not _agree(found, layouts := self._sampled_layouts()):
            self.pin()
        return _fitted(found, layouts)


class _LazySpec:
    """A `ResultSpec` that works out its shape only for the rules that need it."""

    def __init__(self, call: SampledCall, layout: Layout) -> None:
        self._call, self._layout = call, layout

    @property
    def dtype(self) -> DType:
        return our_dtype(self._layout.dtype)

    @property
    def shape(self) -> Shape:
        return self._call.shape()


def _agree(found: Any, layouts: Any) -> bool:
    if isinstance(layouts, Layout):
        return found is None or (not layouts.is_view and tuple(map(sampled, found.shape)) == layouts.shape)
    if isinstance(layouts, list | tuple):
        return len(found) == len(layouts) and all(map(_agree, found, layouts))
    return layouts is None and found is None


def _fitted(found: Any, layouts: Any) -> Any:
    if isinstance(layouts, list | tuple) and not isinstance(layouts, Layout):
        return type(layouts)(map(_fitted, found, layouts))
    if found is None and layouts is not None and layouts.shape:  # Only PyTorch's own backward pass reads this result.
        return Layout.dense((0,), layouts.dtype, layouts.device)
    if found is None or not is_dynamic(*found.shape):
        return layouts
    return Layout.dense(found.shape, layouts.dtype, layouts.device, layouts.axes_by_stride)


def host_layouts(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the result layouts of an operator without a rule, or pin its sizes. Many meta kernels take `SymInt`s."""

    def on_meta(x: Any) -> Any:
        if isinstance(x, Layout):
            return torch.empty_strided(*x.with_numbers(to_symbolic)[:2], dtype=x.dtype, device="meta")
        return torch.device("meta") if isinstance(x, torch.device) else to_symbolic(x)

    def shaped(x: Any) -> Any:
        is_tensor = isinstance(x, torch.Tensor)
        return Layout.dense(tuple(map(from_symbolic, x.shape)), x.dtype, x.device) if is_tensor else x

    described = map_nested(_described, (list(args), dict(kwargs)))
    with suppress(Exception):
        positional, named = map_nested(on_meta, described)
        # Native code that needs plain sizes asks for them by operators such as `aten.size`, which give no tensor.
        if items_of(torch.Tensor, positional) and items_of(
            Layout, found := map_nested(shaped, op(*positional, **named))
        ):
            return SampledCall(op, described, result_device(args, kwargs)).layouts_for(found)
    return pin_sizes((args, kwargs))


def dynamic_call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ExactCall | None:
    """Return the call if it has run-time sizes, and else None. Bad arguments raise."""
    if not has_symbols() or not _numbers_in(described := map_nested(_described, (list(args), dict(kwargs)))):
        return None
    if view := entry_for(VIEWS, op):
        operand, *others = schemas.with_defaults(op, *described)[0]
        return ExactCall(view(operand._replace(is_view=True), *others))
    return SampledCall(op, described, result_device(args, kwargs))
