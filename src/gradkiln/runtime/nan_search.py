"""`GRADKILN_DEBUG=nan`: undoes a run that gives NaN, and repeats it in the interpreter to find the first cause."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradkiln._dtypes import Array, is_float
from gradkiln._errors import DivergenceError
from gradkiln.graph.concrete import concrete_copies
from gradkiln.graph.graph import Graph, Input
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import Loop, Scopes, results_by_end
from gradkiln.runtime.executable import Feed
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.symbolic import shown_as


def _has_nan(array: Array) -> bool:
    return is_float(array.dtype) and bool(np.isnan(array).any())


def _has_infinity(array: Array) -> bool:
    return is_float(array.dtype) and bool(np.isinf(array).any())


class NanSearch:
    def __init__(self, graph: Graph, inputs: Sequence[Node], states: Mapping[Node, Storage]) -> None:
        self._graph, self._inputs, self._states = graph, inputs, states
        # These are the run's inputs, and the value that each state had before the run first wrote it.
        self._initial: dict[Node, Array] = {}
        self._initial_of_pending = weakref.WeakKeyDictionary[SavedValues, dict[Node, Array]]()

    def run(
        self,
        values: Sequence[Feed],
        phase: int,
        saved: SavedValues | None,
        sizes: RunSizes,
        run: Callable[[], list[Storage]],
    ) -> list[Storage]:
        if phase == 0:
            arrays = (x.array if isinstance(x, Storage) else x for x in values)
            self._initial = {node: np.array(x, node.dtype) for node, x in zip(self._inputs, arrays, strict=True)}
        if saved is not None and phase == 0:  # Other runs may come between the phases, and each binds its own slots.
            slots = {node: storage.array.copy() for node, storage in self._states.items()}
            self._initial_of_pending[saved] = slots | self._initial
        elif saved is not None:
            self._initial = self._initial_of_pending.get(saved, {})
        results, writes = self._graph.phases[phase].outputs, self._graph.phases[phase].writes
        before = {node: self._states[node].array.copy() for node in writes}
        self._initial = before | self._initial
        outputs = run()
        # An infinite result may be intended. Infinite state is an error, since it leads to NaN in the next step.
        bad = [node for node, output in zip(results, outputs, strict=True) if _has_nan(output.array)]
        for node, value in writes.items():
            after = self._states[node].array
            if _has_nan(after) or (_has_infinity(after) and not _has_infinity(before[node])):
                bad.append(value)
        if not bad:
            return outputs
        for node, array in before.items():
            self._states[node].write(array)
        with shown_as(sizes.of):
            raise DivergenceError(f"{self._explanation(bad[0], sizes)}\nNo weight or statistic has changed.")

    def _explanation(self, root: Node, sizes: RunSizes) -> str:
        inputs = {node: storage.array for node, storage in self._states.items()} | self._initial
        copies = concrete_copies([root], sizes.of)
        root, inputs = copies[root], {copies[node]: array for node, array in inputs.items() if node in copies}
        originals = {copy: node for node, copy in copies.items()}
        # For each non-finite value: whether it holds NaN, the node where NaN began, and the first non-finite node.
        causes: dict[Node, tuple[bool, Node, Node]] = {}
        loops = [Loop(*ends, Scopes()) for ends in results_by_end(ancestors([root])).items()]
        carried = {state: [value] for loop in loops for state, value in loop.states.items()}

        def observe(node: Node, array: Array) -> None:
            is_nan = _has_nan(array)
            if (is_nan or _has_infinity(array)) and not (node in causes and causes[node][0] >= is_nan):
                sources = [*node.inputs, *carried.get(node, ())]
                earlier = sorted((causes[x] for x in sources if x in causes), key=lambda cause: not cause[0])
                was_nan, start, overflow = earlier[0] if earlier else (False, node, node)
                causes[node] = is_nan, start if was_nan or not is_nan else node, overflow

        for node, array in inputs.items():
            observe(node, array)
        evaluate([root], inputs, observe=observe)
        if root not in causes:
            result = self._describe(originals[root])
            return f"{result} gave a value that is not finite, which rounding alone must have caused."
        is_nan, start, overflow = causes[root][0], *map(originals.__getitem__, causes[root][1:])
        if not is_nan:
            return f"infinity first appeared in {self._describe(overflow)}."
        cause = "" if overflow is start else f" It came from infinity in {self._describe(overflow)}."
        return f"NaN first appeared in {self._describe(start)}.{cause}"

    def _describe(self, node: Node) -> str:
        if isinstance(node.op, Input):
            reader = next((x for x in self._graph.nodes() if node in x.inputs and x.origin.layer), None)
            kind = f"a {node.op.role}" if node.op.role else "an argument"
            return f"{kind} of shape {node.shape}" + (f', which layer "{reader.origin.layer}" reads' if reader else "")
        place = f'layer "{node.origin.layer}"' if node.origin.layer else "the code outside the layers"
        return f"{'the backward pass of ' * node.origin.backward}{place}, in the operator {node.op.name}"
