"""`torch.compile(backend="gradkiln")` under PyTorch's autograd."""

import copy

import pytest
import torch
from oracle import agree, run_python, sample
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import gradkiln as gk
from gradkiln.frontends.torch.backend import compile_graph
from gradkiln.frontends.torch.graph_cache import GraphCache
from gradkiln.frontends.torch.graph_program import GraphProgram

pytestmark = pytest.mark.filterwarnings("error:(gradkiln has no|a graph runs)")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 2))


def same_effects(use, model, **options):
    """`use(model)` gives the same results and gradients with the model compiled."""
    twin, results = copy.deepcopy(model), []
    for each in (torch.compile(model, backend="gradkiln", **options), twin):
        torch.manual_seed(1)
        results.append(use(each))
    for got, expected in zip(*results, strict=True):
        agree(got, expected)
    for (name, ours), theirs in zip(
        model.state_dict(keep_vars=True).items(), twin.state_dict(keep_vars=True).values(), strict=True
    ):
        agree(ours, theirs, what=name)
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            agree(ours.grad, theirs.grad, what=name)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, *args):
        return self.function(self, *args)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_several_forward_passes_before_their_backward_passes(device):
    def use(model):
        first, second, unused, third = (model(torch.randn(6, 3, 5, 5)) for _ in range(4))
        third.square().sum().backward()
        (first * second).sum().backward(retain_graph=True)
        first.sin().sum().backward()
        return first, second, unused, third

    same_effects(use, network(), options={"device": device})


def test_batches_of_other_sizes_modes_and_layouts():
    def use(model):
        results = [model(torch.randn(size, 3, 5, 5)) for size in (2, 3, 5)]
        results.append(model(torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last)))
        results.append(model(torch.randn(2, 3, 10, 5)[:, :, ::2]))
        sum(y.sum() for y in results).backward()
        with torch.inference_mode():
            return [*results, model.eval()(torch.randn(1, 3, 5, 5))]

    same_effects(use, network())


@pytest.fixture
def programs(monkeypatch):
    """Lists the programs that the backend compiles."""
    found, compile = [], GraphCache._compile
    monkeypatch.setattr(GraphCache, "_compile", lambda *arguments: found.append(compile(*arguments)) or found[-1])
    monkeypatch.setenv("GRADKILN_DEBUG", "strict_sizes")
    return found


# In each order, Dynamo by itself would make four or five graphs.
ORDERS = [
    [(4, 6), (3, 6), (1, 6), (1, 9), (3, 9), (4, 6), (2, 1)],
    [(4, 6), (4, 9), (1, 9), (3, 9)],
    [(4, 6), (1, 6), (1, 9), (3, 6), (3, 9)],
    [(1, 6), (1, 9), (2, 9), (5, 7)],
]


@pytest.mark.parametrize(("order", "device"), sample([*((x, "cpu") for x in ORDERS), (ORDERS[0], "opencl")], 5))
def test_three_programs_serve_any_order_of_shapes_before_one_backward_pass(order, device, programs):
    def function(self, x):
        rows, length, _ = x.shape
        h = self.a(x).view(rows, length, 2, 2).transpose(1, 2).tanh() + torch.arange(length)[:, None]
        return h.sum(2), x[:, -1], rows * length

    def use(model):
        xs = [torch.randn(*shape, 4, requires_grad=True) for shape in order]
        results = list(map(model, xs))
        assert [count for _, _, count in results] == [rows * length for rows, length in order]
        sum(h.square().sum() + last.sum() for h, last, _ in results).backward()
        return [*(y for result in results for y in result[:2]), *(x.grad for x in xs)]

    same_effects(use, Function(function), options={"device": device})
    assert [bool(x.shapes.scope.symbols) for x in programs] in ([False, True], [False, True, True])


def test_a_branch_on_a_size_is_not_served_by_the_other_branch(programs):
    def use(model):
        return [model(torch.randn(rows, 4)) for rows in (2, 3, 7, 1, 8, 4)]

    same_effects(use, Function(lambda self, x: x.flatten()[: 3 if len(x) == 1 else 2 if len(x) > 5 else len(x)] * 2))
    assert len(programs) == 4


def test_a_reset_forgets_the_programs(programs):
    model, kept = Function(lambda self, x: self.a(x)), []
    for _ in range(2):
        kept.append(torch.compile(model, backend="gradkiln")(torch.ones(2, 4)))
        torch.compiler.reset()
    assert len(programs) == 2


def test_an_unused_result_gives_no_gradient():
    def use(model):
        x = torch.randn(3, 4, requires_grad=True)
        for number in (1, 1, 0, 1):
            model.zero_grad()
            model(x)[number].sum().backward()
        return [x.grad]

    same_effects(use, Function(lambda self, x: (self.a(x).square().sum(), self.b(x), (x * 0).sqrt())))


@pytest.mark.parametrize("detached", [False, True])
def test_an_unused_result_that_the_gradient_passes_through_costs_no_second_forward_pass(detached, monkeypatch):
    def function(self, x):
        hidden = self.a(x).relu()
        return hidden, self.b(hidden.detach() if detached else hidden)

    def use(model):
        x = torch.randn(3, 4)
        for _ in range(2):
            model(x)[1].square().sum().backward()
        return []

    runs, forward = [], GraphProgram.forward
    monkeypatch.setattr(GraphProgram, "forward", lambda *arguments: runs.append(1) or forward(*arguments))
    same_effects(use, Function(function))
    assert len(runs) == 2 + detached


def test_a_large_input_that_pytorch_does_not_save_may_change_before_the_backward_pass():
    def use(model):
        x = torch.randn(1 << 16, 4)  # Its activation is large enough to be worth recomputing.
        loss = model(x).square().mean()
        x.zero_()
        loss.backward()
        return []

    same_effects(use, Function(lambda self, x: self.a(x.tanh())))


@pytest.mark.parametrize("written", [lambda x: x, lambda x: x.data])
def test_a_small_input_that_pytorch_does_not_save_may_change_too(written):
    def use(model):
        x, shift = torch.randn(3, 4), torch.randn(4)
        loss = model(x, shift).square().mean()
        written(shift).add_(1)
        loss.backward()
        return []

    same_effects(use, Function(lambda self, x, shift: (x + shift) * self.a.bias))


def test_the_backward_pass_keeps_looked_up_rows_and_not_their_table(monkeypatch):
    programs, forward = [], GraphProgram.forward
    monkeypatch.setattr(GraphProgram, "forward", lambda self, *args: programs.append(self) or forward(self, *args))

    def use(model):
        table = torch.randn(50, 4)
        loss = model(table, torch.tensor([3, 7])).square().mean()
        table.zero_()
        loss.backward()
        return []

    same_effects(use, Function(lambda self, table, ids: torch.nn.functional.embedding(ids, table) * self.a.bias))
    assert programs and not any(program.read_only_to_recompute for program in programs)


def test_graph_breaks_and_writes_across_them():
    def function(self, x, count):
        h = self.a(x)
        row = h[0]
        if h.sum() > 100:
            h = -h
        h.relu_()
        count += 1
        with torch.no_grad():
            torch._dynamo.graph_break()
            scale = h.mean()
        return self.b(h) * scale + row, x.t()

    def use(model):
        x, count = torch.randn(3, 4), torch.zeros(())
        y, transposed = model(x, count)
        y.sum().backward()
        transposed[0] = 5
        return y, x, count

    same_effects(use, Function(function))


def test_a_float_that_varies():
    same_effects(
        lambda model: [model(torch.ones(2, 4), x) for x in (0.5, 1.5, 2.5)], Function(lambda self, x, k: self.a(x) * k)
    )


def test_under_a_checkpoint():
    def use(model):
        y = checkpoint(model, torch.randn(3, 4), use_reentrant=False)
        y.sum().backward()
        return [y]

    same_effects(use, Function(lambda self, x: self.b(self.a(x).tanh())))


def test_a_weight_changed_before_the_backward_pass_is_refused():
    model = Function(lambda self, x: self.b(self.a(x).tanh()))
    loss = torch.compile(model, backend="gradkiln")(torch.randn(3, 4)).sum()
    with torch.no_grad():
        model.b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_graph_that_cannot_be_compiled_runs_in_pytorch():
    model = Function(lambda self, x: self.a(x)[x > 0])
    with pytest.warns(RuntimeWarning, match="a graph runs in PyTorch"):
        same_effects(lambda model: [model(torch.randn(3, 4))], model, fullgraph=True)


def test_a_write_to_aliased_inputs_runs_in_pytorch():
    def function(self, x, y):
        x.mul_(2)
        return self.a(y)

    def use(model):
        x = torch.randn(4, 4)
        return model(x[:3], x[1:]), x

    with pytest.warns(RuntimeWarning, match="in PyTorch.* shares its memory with another"):
        same_effects(use, Function(function))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
def test_tensors_on_a_card_that_gradkiln_cannot_reach_run_in_pytorch():
    with FakeTensorMode():
        on_card = torch.empty(3, device="cuda:0")
    graph = torch.fx.symbolic_trace(lambda x: (x + 1,))
    with pytest.warns(RuntimeWarning, match="(?i)a graph runs in PyTorch.*cuda"):
        run = compile_graph(graph, [on_card])
    assert run(torch.ones(3))[0].tolist() == [2, 2, 2]


def test_a_result_may_be_a_view_in_only_some_calls():
    def use(model):
        for x in (torch.randn(4, 3).t(), torch.randn(3, 4)):
            sum(y.square().sum() for y in model(x.requires_grad_())).backward()
            yield x.grad

    same_effects(lambda model: list(use(model)), Function(lambda self, x: (x.contiguous(), x * 2)))


def test_two_copies_of_one_tensor_share_memory_where_a_size_of_one_makes_them_views():
    def copies(x):
        y = (x + 1).t()
        return y.contiguous(), y.contiguous()

    compiled = torch.compile(copies, backend="gradkiln", dynamic=True)
    for rows in (3, 1):
        first, second = compiled(torch.zeros(rows, 4))
        first.zero_()
        assert second.any() == (rows > 1)


@pytest.mark.parametrize("numbers", [(2, 3, 2**40), (2.0, 0.0, -0.0)])
def test_a_number_that_varies_may_take_any_value(numbers):
    compiled, x = torch.compile(lambda x, n: 1 / (x * n), backend="gradkiln"), torch.ones(2)
    for number in numbers:
        torch.testing.assert_close(compiled(x, number), 1 / (x * number), atol=0, rtol=1e-6)


def test_options_that_mean_nothing_are_refused():
    with pytest.raises(Exception, match="has no modes") as raised:
        torch.compile(network(), backend="gradkiln", mode="max-autotune")(torch.randn(2, 3, 5, 5))
    assert isinstance(raised.value.inner_exception, gk.Error)


def test_it_needs_no_import_and_no_compiler():
    code = """
        import os, sys, torch
        os.environ.update(PATH="", CXX="none")
        model = torch.compile(torch.nn.Linear(2, 1), backend="gradkiln")
        model(torch.ones(3, 2)).sum().backward()
        assert model.weight.grad.tolist() == [[3, 3]] and "gradkiln" in sys.modules
    """
    run_python(code)
