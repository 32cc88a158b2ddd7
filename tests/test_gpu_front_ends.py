"""Executors, MXNet's interface, single passes, ONNX's backend and the command line on a GPU."""

import copy

import numpy as np
import pytest
from gpus import mxnet_gpu
from onnx import TensorProto, helper
from oracle import agree, gpu, normal

import gradkiln as gk
import gradkiln.mxnet as mx
from gradkiln import dnn, nn
from gradkiln.cli.main import main
from gradkiln.runtime import device as discovery


@pytest.fixture
def transfers(monkeypatch):
    """The direction and bytes of each transfer to or from the first GPU."""
    backend, log = gpu()._backend, []
    upload, download = backend.upload, backend.download
    monkeypatch.setattr(backend, "upload", lambda to, array: (log.append(("up", array.size)), upload(to, array)))
    monkeypatch.setattr(backend, "download", lambda array, of: (log.append(("down", array.size)), download(array, of)))
    return log


def on_gpu(array):
    return gk.tensor(array).to(gpu())


def values(tensor):
    """Unlike numpy(), this leaves the caller with no memory that later runs would have to keep up to date."""
    return tensor.cpu().numpy()


# Executors


def network():
    gk.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


def graph_of(model):
    return gk.trace(model, {"x": gk.Spec((6, 5))})


def agree_in_arrays(ours, theirs):
    for kind in ("output_dict", "grad_dict", "aux_dict"):
        for name, expected in getattr(theirs, kind).items():
            agree(values(getattr(ours, kind)[name]), expected, what=name)


def test_an_executor_keeps_its_arrays_on_the_gpu(transfers):
    x, head = on_gpu(normal(6, 5)), on_gpu(normal(6, 3, seed=1))
    ours, theirs = (graph_of(network()).simple_bind(device, "add") for device in (gpu(), "cpu"))
    for step in range(3):
        transfers.clear()
        ours.forward(is_train=True, x=x)
        ours.backward(head)
        ours.backward(head)  # which puts the running statistics back, and repeats the forward pass
        assert step == 0 or not transfers
    for _ in range(3):
        theirs.forward(is_train=True, x=x)
        theirs.backward(head)
        theirs.backward(head)
    assert {t.device for t in (ours.arg_dict["x"], *ours.grad_arrays, *ours.outputs)} == {gpu()}
    # The first bias has no effect under batch norm, so its gradient is only rounding.
    ours.grad_dict["0.bias"].copy_(theirs.grad_dict["0.bias"])
    agree_in_arrays(ours, theirs)


def test_groups_on_a_cpu_and_two_gpus(transfers):
    def build():
        gk.manual_seed(0)
        return graph_of(nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))

    ours = build().simple_bind(gpu(), group2ctx={"1": "cpu", "2": gpu(1)}, readable=True)
    theirs = build().simple_bind("cpu")
    for seed in range(2):
        for executor in (theirs, ours):
            executor.arg_dict["x"].copy_(normal(6, 5, seed=seed))
            transfers.clear()
            executor.forward(is_train=True)
            executor.backward(normal(6, 3, seed=2))
        crossed = list(transfers)
        agree_in_arrays(ours, theirs)
    assert crossed == [("up", 6 * 5 * 4), ("down", 6 * 4 * 4), ("up", 6 * 4 * 4)]
    assert [x.device for x in ours.layer_values.values()] == [gpu(), "cpu", gpu(1)]


def test_a_trace_knows_the_device_of_each_group():
    class Telling(nn.Module):
        def forward(self, x):
            seen.append(x.device)
            return x + 1

    seen = []
    graph = graph_of(nn.Sequential(Telling(), Telling()))
    seen.clear()
    graph.simple_bind(gpu(), group2ctx={"1": "cpu"})
    assert seen == [gpu(), "cpu"]


def squares(shape=(2, 3)):
    return gk.trace(lambda x: x * x, {"x": gk.Spec(shape)})


def test_host_arrays_are_read_and_written_in_every_run():
    x, slope, result = normal(2, 3), np.zeros((2, 6), np.float32)[:, ::2], np.zeros((2, 3), np.float32)
    executor = squares().bind(gpu(), [x], [slope], outputs=[result])
    for _ in range(2):
        x += 1
        executor.forward(is_train=True)
        executor.backward(np.ones((2, 3)))
        agree(result, x * x)
        agree(slope, 2 * x)


@pytest.mark.parametrize("start", [4, 1])
def test_views_of_a_gpu_tensor_stay_there(transfers, start):
    before = normal(24)
    flat, head = on_gpu(before), on_gpu(np.ones((2, 3), np.float32))
    x, slope = flat[start : start + 6].view(2, 3), flat[start + 8 : start + 14].view(2, 3)
    transfers.clear()
    executor = squares().bind(gpu(), [x], [slope], "add")
    for step in range(2):
        executor.forward(is_train=True)
        executor.backward(head)
        assert step == 0 or not transfers
        transfers.clear()
    before[start + 8 : start + 14] += 4 * before[start : start + 6]
    agree(values(flat), before)
    flat.zero_()
    assert not values(executor.forward()[0]).any()


def test_reshaped_and_sharing_executors_and_monitors(transfers):
    x, shown = normal(4, 3), {}
    large = gk.trace(nn.Sequential(nn.Tanh()), {"x": gk.Spec((4, 3))}).simple_bind(gpu(), "null")
    (output,) = large.forward(x=x)
    small = large.reshape(x=(2, 3))
    small.set_monitor_callback(shown.__setitem__)
    transfers.clear()
    small.forward()
    assert not transfers and shown["0_output"].device == gpu()
    agree(values(shown["0_output"]), np.tanh(x[:2]))

    held, before = output.numpy(), np.tanh(x)
    x[:2] = 0
    small.forward(x=x[:2])
    agree(held, before)
    agree(large.forward()[0], np.tanh(x))
    assert small.reshape(allow_up_sizing=True, x=(9, 3)).arg_dict["x"].device == gpu()


def test_a_descriptor_is_for_the_groups_of_its_own_backend():
    pin = dnn.Matmul((6, 5), (5, 4)).forward.choose(algorithms="naive").descriptor
    with pytest.raises(gk.Error, match="unknown or stale"):
        graph_of(network()).simple_bind(gpu(), algorithms=pin)
    plan = graph_of(network()).simple_bind(gpu(), "null", group2ctx={"3": "cpu"}, algorithms=pin).plan()
    assert {x.layer: x.algorithm == "naive" for x in plan.kernels if x.algorithm} == {"0": False, "3": True}


# MXNet


@pytest.fixture
def context(monkeypatch):
    return mxnet_gpu(monkeypatch)


def test_ndarrays_compute_on_the_gpu(context, transfers):
    x = normal(3, 4)
    there = mx.nd.array(x).as_in_context(context)
    doubled = there + there
    transfers.clear()
    doubled[1:] += there[1:].copy()
    result = doubled.reshape(4, 3).copyto(context).astype("int32")
    mx.nd.waitall()
    assert not transfers and result.context == context and result._tensor.device == gpu()
    expected = x * np.array([[2], [3], [3]], np.float32)
    assert (result.as_in_context(mx.cpu()).asnumpy() == expected.reshape(4, 3).astype(np.int32)).all()
    doubled[0, ::2] = expected[0, ::2] = 7
    agree(doubled[:, 2].asnumpy(), expected[:, 2])
    assert mx.nd.random.uniform(ctx=context)._tensor.device == mx.nd.ones(2, context)._tensor.device == gpu()


def test_mxnet_counts_the_gpus_that_gk_does(monkeypatch):
    monkeypatch.setattr(mx.context, "devices", lambda kind: [gpu()] * 2 if kind == "gpu" else [])
    assert mx.context.num_gpus() == 2
    monkeypatch.undo()
    monkeypatch.setattr(discovery, "_gpus", list)
    assert mx.context.num_gpus() == 0


def test_a_symbol_trains_without_leaving_the_gpu(context, transfers):
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=3, name="fc"), name="softmax")
    given = {"data": normal(6, 5), "fc_weight": normal(3, 5, seed=1), "softmax_label": np.arange(6) % 3}
    weights = []
    for ctx in (mx.cpu(), context):
        executor = net.simple_bind(ctx, {"fc_weight": "write"}, data=(6, 5))
        executor.copy_params_from(given)
        weight, gradient = executor.arg_dict["fc_weight"], executor.grad_dict["fc_weight"]
        for lr in (0.1, 0.2, 0.3):
            transfers.clear()
            executor.forward(is_train=True)
            executor.backward()
            weight -= lr * gradient
        assert all(nbytes <= 32 for _, nbytes in transfers)  # the learning rate, and what the checks of labels find
        weights.append(weight.asnumpy())
    agree(*weights)

    module = mx.mod.Module(net, context=context)
    module.bind([("data", (6, 5))], [("softmax_label", (6,))], for_training=False)
    module.set_params({"fc_weight": weight, "fc_bias": mx.nd.zeros(3)}, {})
    module.forward(mx.io.DataBatch([mx.nd.array(given["data"])]))
    assert module.get_outputs()[0].context == context
    agree(module.get_outputs()[0].asnumpy(), executor.forward()[0].asnumpy())
    with pytest.raises(gk.Error, match=r"is on cpu\(0\), but is bound on gpu\(0\)"):
        net.bind(context, {**executor.arg_dict, "data": mx.nd.zeros((6, 5))})


# Single passes


def test_a_pass_transfers_host_arrays_and_leaves_gpu_tensors(transfers):
    x, weight = normal(2, 3, 5, 5), normal(4, 3, 3, 3, seed=1)
    expected = dnn.Convolution(x.shape, weight.shape).forward(x, weight).numpy()
    forward = dnn.Convolution(x.shape, weight.shape, device=gpu()).forward
    out = np.zeros((2, 4, 3, 6), np.float32)[..., ::2]
    assert forward(x.astype(np.float64), weight, out=out) is out
    agree(out, expected)

    there, results = (on_gpu(x), on_gpu(weight)), on_gpu(np.zeros((2, 2, 4, 3, 3), np.float32))
    transfers.clear()
    fresh = forward(*there)
    forward(*there, out=results[1])
    assert not transfers and fresh.device == gpu()
    agree(values(fresh), expected)
    agree(values(results), np.stack([0 * expected, expected]))


def test_a_workspace_on_the_gpu_is_used_and_any_other_is_refused():
    x, weight = normal(2, 3, 5, 5), normal(4, 3, 3, 3, seed=1)
    on_cpu, forward = (dnn.Convolution(x.shape, weight.shape, device=device).forward for device in ("cpu", gpu()))
    algorithm = max(forward.algorithms(), key=lambda algorithm: algorithm.workspace_size)
    memory = on_gpu(np.full(algorithm.workspace_size + 20, 0xFF, np.uint8))
    for workspace in (memory[3:-17], None, memory[16:-4]):
        agree(forward(x, weight, workspace=workspace, algorithms=algorithm), on_cpu(x, weight))
    after = values(memory)
    assert (after != 0xFF).any() and (after[:3] == 0xFF).all() and (after[-4:] == 0xFF).all()

    for one_pass, workspace, message in (
        (forward, bytearray(len(memory)), "workspace is on the host"),
        (forward, memory[21:], "are needed"),
        (forward, memory[::2], "contiguous"),
        (on_cpu, memory, f"workspace is on {gpu()}"),
    ):
        with pytest.raises(gk.Error, match=message):
            one_pass(x, weight, workspace=workspace, algorithms=algorithm if one_pass is forward else None)


def test_batch_norm_with_its_reserve_on_either_side(transfers):
    x, dy = normal(4, 2, 3, 3) + 100, normal(4, 2, 3, 3, seed=1)

    def passes(device, put):
        norm = dnn.BatchNorm(x.shape, device=device)
        scale, bias, *running = (put(np.ones(norm.parameter_shape, np.float32)) for _ in range(4))
        images, upstream, reserve = put(x), put(dy), put(np.zeros(norm.reserve_size, np.uint8))
        transfers.clear()
        y, *saved = norm.forward(images, scale, bias, *running, reserve=reserve)
        return [y, *running, *norm.gradient(images, scale, *saved, upstream, reserve=reserve)], reserve

    resident = passes(gpu(), on_gpu)
    assert transfers == [("up", 8)]  # avg_factor
    for results, reserve in (resident, passes(gpu(), np.copy)):
        assert np.asarray(reserve).any()
        for got, expected in zip(results, passes("cpu", np.copy)[0], strict=True):
            agree(got, expected)


def test_profiling_times_the_device_and_keeps_backends_apart(transfers, monkeypatch):
    cache = dnn.ProfileCache(persistent=False)
    policy = dnn.Policy(strategy=dnn.Strategy.PROFILE, cache=cache)
    on_cpu, forward = (dnn.Matmul((6, 5), (5, 4), device=device).forward for device in ("cpu", gpu()))
    descriptor = on_cpu.choose(algorithms=policy).descriptor
    monkeypatch.setattr("gradkiln.runtime.selection.profiler.time", None)
    assert forward.choose(algorithms=policy).descriptor.backend == gpu().type and len(cache) == 2
    assert sorted(transfers) == [("up", 5 * 4 * 4), ("up", 6 * 5 * 4)]
    with pytest.raises(gk.Error, match="unknown or stale"):
        forward.choose(algorithms=descriptor)


def test_a_recurrent_layer_sends_its_weights_only_when_they_change(transfers):
    cell, sources = nn.RNNCell(7, 5), normal(2, 3, 7)

    def passes(layer, weights):
        outputs, training_states, _ = layer.forward(sources, weights)
        of_inputs, of_weights, _ = layer.gradient(sources, outputs, training_states, weights)
        return [*outputs, *of_inputs, *map(of_weights.read, of_weights.shapes)]

    ours, theirs = (
        (layer, layer.initial_weights()) for layer in (dnn.RecurrentLayer(cell, device=x) for x in (gpu(), "cpu"))
    )
    passes(*ours)
    transfers.clear()
    passes(*ours)
    assert ("up", 5 * 5 * 4) not in transfers and ours[1].tensors[0].device == gpu()
    for _, weights in (ours, theirs):
        for matrix_id, shape in weights.shapes.items():
            weights.write(matrix_id, normal(*shape, seed=matrix_id))
    for got, expected in zip(passes(*ours), passes(*theirs), strict=True):
        agree(got, expected)


# ONNX and checkpoints


def test_the_onnx_backend_runs_where_it_is_told(transfers):
    backend, x = gk.onnx.Backend, normal(2, 3)
    assert backend.supports_device(gpu().name) and backend.supports_device("CPU:0")
    assert backend.supports_device("CUDA") == any(device.type == "cuda" for device in gk.devices())
    assert not any(map(backend.supports_device, ["CUDA:99", "opencl:99", "TPU", ""]))
    agree(backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [x], gpu().name)[0], -x)
    assert transfers == [("up", x.nbytes), ("down", x.nbytes)]
    declared = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])]
    with pytest.raises(gk.Error, match=r"(?i)cuda"):
        backend.prepare(helper.make_model(helper.make_graph([], "nothing", declared, declared)), "CUDA:99")


def test_a_model_that_was_trained_on_a_gpu_is_exported_and_saved(tmp_path):
    gk.manual_seed(0)
    model, x = nn.Linear(5, 3).to(gpu()), normal(6, 5)
    before = copy.deepcopy(model).cpu()

    def trainer_of(model, device):
        optimizer = gk.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return gk.Trainer(model, lambda model, x: model(x).sum(), optimizer, device=device)

    trainer, twin = trainer_of(model, gpu()), trainer_of(before, "cpu")
    trainer.step(x)
    trainer.save(tmp_path / "run.safetensors")
    twin.load(tmp_path / "run.safetensors")
    trainer.step(x)
    twin.step(x)
    gk.onnx.save(model, tmp_path / "model.onnx", on_gpu(x))
    loaded = gk.onnx.load(tmp_path / "model.onnx")
    agree(loaded(x)[0], before(x))
    gk.onnx.save(loaded.to(gpu()), tmp_path / "again.onnx")
    agree(gk.onnx.load(tmp_path / "again.onnx")(x)[0], before(x))


# The command line


def test_the_command_lists_devices_and_what_to_install(capsys, monkeypatch):
    device, find = gpu(), discovery._discover

    def without_the_other_driver(type):
        if type != device.type:
            raise discovery.DeviceError("no driver.\nInstall one.")
        return find(type)

    monkeypatch.setattr(discovery, "_discover", without_the_other_driver)
    assert main(["devices"]) == 0
    headings, *rows, gap, advice = capsys.readouterr().out.splitlines()
    assert headings.split()[:4] == ["name", "kind", "model", "memory"] and not gap
    assert [row.split()[:2] for row in rows] == [[x.name, x.kind] for x in gk.devices()]
    assert [row.split()[0] for row in rows if row.endswith("*")] == [gk.Device("auto").name]
    assert advice.endswith(": no driver. Install one.")

    assert main(["devices", "--kind", "cpu", "--no-low-power"]) == 0
    assert device.name not in capsys.readouterr().out
    assert main(["devices", "--kind", "cpu", "--low-power"]) == 1
    assert "Install one" in capsys.readouterr().err
