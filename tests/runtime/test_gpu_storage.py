"""Tensors, modules and state on a GPU backend: one value, which moves only when it has to."""

import copy
import os
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import altered
from oracle import agree, agree_in_state, cross_entropy, gpu, normal, same_bits

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln._errors import DeviceError
from gradkiln.backends.gpu.discovered_gpu import DiscoveredGpu
from gradkiln.runtime import device as device_module

X, Y = normal(6, 12), np.arange(6) % 5


def network():
    return nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5))


def trainer_for(model, **options):
    return gk.Trainer(model, cross_entropy, optim.SGD(model.parameters(), 0.1, momentum=0.9), **options)


@pytest.fixture
def moved(monkeypatch):
    """Counts the bytes that go each way, in pieces larger than a few numbers."""
    counts, backend = Counter(), gpu()._backend
    for name, place in (("upload", 1), ("download", 0)):

        def counting(*arguments, name=name, place=place, real=getattr(backend, name)):  # noqa: B008
            counts[name] += arguments[place].nbytes * (arguments[place].nbytes > 32)
            real(*arguments)

        monkeypatch.setattr(backend, name, counting)
    return counts


def test_a_step_moves_nothing_but_its_batch(moved):
    trainer = trainer_for(network(), device=gpu())
    trainer.step(X, Y)
    moved.clear()
    assert trainer.step(X, Y).device == gpu()
    assert +moved == {"upload": X.nbytes + Y.nbytes}
    batch = gk.tensor(X, device=gpu()), gk.tensor(Y).to(gpu())
    moved.clear()
    trainer.step(*batch).item()
    trainer.forward(*batch)
    trainer.backward()
    trainer.update()
    assert +moved == {}


def test_sizes_are_uploaded_only_when_they_change(moved):
    function = gk.compile(lambda x: x.T.flatten() / x.shape[0], device=gpu(), dynamic=True)
    first, second = (gk.tensor(x, device=gpu()) for x in (X, normal(3, 5)))
    uploads = []
    for x in (first, first, second, second):
        moved.clear()
        function(x)
        uploads.append(moved["upload"] > 0)
    assert uploads == [True, False, True, False]


def test_a_result_feeds_the_next_program_where_it_lies(moved):
    double = gk.compile(lambda x: x * 2, device=gpu(), dynamic=False)
    result = double(double(double(X)))
    assert +moved == {"upload": X.nbytes}
    agree(result.cpu(), X * 8, 0)
    moved.clear()
    results = [double(view) for view in (result[1:4], result.T, result.flatten()[1:])]
    assert +moved == {}
    for got, expected in zip(results, (X[1:4], X.T, X.ravel()[1:]), strict=True):
        agree(got, expected * 16, 0)


def test_every_device_sees_what_any_other_has_written():
    model, expected = network(), network()
    expected.load_state_dict(model.state_dict())
    rule, reference = optim.SGD(model.parameters(), 0.1, momentum=0.9), trainer_for(expected)
    trainers = [gk.Trainer(model, cross_entropy, rule, device=device) for device in ("cpu", gpu(), gpu(1))]
    for index in (0, 1, 0, 2, 1, 1, 0):
        agree(trainers[index].step(X, Y), reference.step(X, Y))
    for changed in (model, expected):
        with gk.no_grad():
            changed[0].weight.mul_(0.5)
    agree(trainers[1].step(X, Y), reference.step(X, Y))
    agree_in_state(model, expected)


def test_folded_weights_follow_training_on_another_device():
    model = network()
    on_gpu, trainer = gk.compile(model, device=gpu()), trainer_for(model, device="cpu")
    for _ in range(2):
        model.train()
        trainer.step(X, Y)
        model.eval()
        agree(on_gpu(X), model(X))


def test_gradients_add_up_and_can_be_read_and_written():
    def run(device):
        gk.manual_seed(1)
        trainer, kept = trainer_for(model := network(), device=device), []
        for _ in range(2):
            for _ in range(2):
                trainer.forward(X, Y)
                trainer.backward()
            kept.append(model[0].weight.grad)
            model[3].weight.grad.numpy()[0] = 0
            model[3].bias.grad.mul_(2)
            trainer.update()
        return model, gk.stack(kept)

    (model, gradients), (expected, expected_gradients) = run(gpu()), run("cpu")
    agree_in_state(model, expected)
    agree(gradients, expected_gradients)


def test_memory_that_the_user_holds_stays_shared():
    array = np.ones(4, np.float32)
    shared, placed = gk.from_numpy(array), gk.ones(4, device=gpu())
    step = gk.compile(lambda: shared.add_(placed).sum(), device=gpu())
    step()
    assert array.tolist() == [2] * 4
    array[0], placed.numpy()[1] = 10, 5
    step()
    assert array.tolist() == [11, 7, 3, 3]


def test_a_bad_label_is_named_and_a_profile_changes_nothing():
    trainer = trainer_for(model := network(), device=gpu())
    trainer.step(X, Y)
    before, twin = model.state_dict(), copy.deepcopy(trainer.optimizer.state_dict())
    with pytest.raises(IndexError, match="7"):
        trainer.step(X, Y + 3 * (Y == 4))
    profile = trainer.profile(X, Y)
    assert len(profile.kernels) == len(trainer.plan(X, Y).kernels) and all(x.seconds > 0 for x in profile.kernels)
    same_bits(before, model.state_dict())
    same_bits(twin["state"][0], trainer.optimizer.state_dict()["state"][0])
    agree(trainer.evaluate(X, Y), cross_entropy(copy.deepcopy(model), X, Y))


def test_a_checkpoint_goes_from_one_device_to_another(tmp_path):
    first, second = trainer_for(network(), device=gpu()), trainer_for(network(), device="cpu")
    first.step(X, Y)
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    agree(second.step(X, Y), first.step(X, Y))
    second.save(tmp_path / "run")
    first.step(X, Y)
    first.load(tmp_path / "run")
    agree(first.step(X, Y), second.step(X, Y))
    agree_in_state(first.model, second.model)


def test_programs_run_where_the_model_has_been_put():
    model = network()
    trainer, expected = trainer_for(model), copy.deepcopy(model)(X)
    assert model(X).device == "cpu"
    assert model.to(gpu()) is model and {x.device for x in (*model.parameters(), *model.buffers())} == {gpu()}
    agree(model(X), expected)
    assert model(X).device == gk.compile(model)(X).device == trainer.step(X, Y).device == gpu()
    assert gk.compile(model, device="cpu")(X).device == "cpu"
    assert copy.deepcopy(model)[0].weight.device == model.double()[0].weight.device == gpu()
    assert model.cpu()(X).device == "cpu"
    assert nn.Tanh()(gk.ones(2, device=gpu())).device == nn.PReLU(device=gpu()).weight.device == gpu()


def test_tensors_are_made_and_moved_as_in_pytorch():
    x, device = gk.tensor(X), gpu()
    there = x.to(device)
    assert there.to(device) is there and x.to("cpu:1") is x and there.cpu().device == "cpu"
    made = [gk.zeros(2, device=device), gk.full((2,), 3, device=device), gk.arange(3, device=device), x.to(there)]
    made += [gk.eye(2, device=device), gk.randint(3, (2,), device=device), gk.randperm(3, device=device)]
    made += [gk.linspace(0, 1, 3, device=device), gk.ones_like(there), there.new_zeros(2), there.half(), there.T]
    assert [tensor.device for tensor in made] == [device] * len(made)
    assert f"device='{device}'" in repr(there)
    agree(gk.compile(lambda t: t + gk.ones(6, device=t.device))(there.T), X.T + 1)
    x.zero_()
    agree(there, X, 0)


def test_a_pickled_tensor_opens_where_its_gpu_is_missing(monkeypatch):
    stored = pickle.dumps(gk.compile(gk.neg, device=gpu())(X))
    assert pickle.loads(stored).device == gpu()

    def find(type):
        raise DeviceError("no driver")

    monkeypatch.setattr(device_module, "_discover", find)
    assert pickle.loads(stored).device == "cpu"
    agree(pickle.loads(stored), -X, 0)


def test_memory_is_used_again_and_running_out_is_an_error():
    device = altered(memory_bytes=1 << 20)
    negate, x = gk.compile(gk.neg, device=device), normal(10_000)
    for _ in range(100):
        negate(x)
    kept = []
    with pytest.raises(MemoryError, match="has no room"):
        for _ in range(100):
            kept.append(negate(x))
    assert len(kept) > 20
    kept.clear()
    agree(negate(normal(30_000)), -normal(30_000), 0)


def test_threads_share_a_device():
    function = gk.compile(lambda x: x * x, device=gpu())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: function(np.full(300, n, np.float32)).numpy(), range(100)))
    agree(np.stack(results), np.arange(100.0)[:, None].repeat(300, 1) ** 2, 0)


def test_a_forked_process_is_refused(monkeypatch):
    negate = gk.compile(gk.neg, device=gpu())
    negate(X)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(gk.Error, match="spawn"):
        negate(X)


def test_a_forked_process_is_refused_a_device_that_was_only_listed(monkeypatch):
    listed = DiscoveredGpu(gpu()._discovered.description, lambda: pytest.fail("the driver was called"))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(gk.Error, match="spawn"):
        _ = listed.backend


def test_a_parametrization_that_changes_the_shape_leaves_the_weight_on_its_device():
    layer = nn.Linear(4, 3).to(gpu())
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Flatten(0), unsafe=True)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert (layer.weight.shape, layer.weight.device) == ((12,), gpu())
