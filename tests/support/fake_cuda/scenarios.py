"""What tests/backends/cuda/test_cuda.py runs on the stand-in driver, one after the other in a process of their own."""

import copy
import ctypes
import gc
import json
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver

import gradkiln as gk
from fake_cuda import load_twins_too
from gradkiln import nn, optim
from gradkiln._errors import DeviceError, OutOfMemoryError, UsageError
from gradkiln._lru import LruCache
from gradkiln.backends.gpu.backend import Address, GpuLaunch
from gradkiln.graph.graph import Graph, Input, Phase, input_node
from gradkiln.ops.elementwise import mul, neg
from gradkiln.ops.host_call import host_call
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import reshape
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.program import Program
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.scope import SizeScope

_RNG = np.random.default_rng(0)


def _backend():
    return gk.Device("cuda")._backend


def _downloaded(address, nbytes):
    result = np.empty(nbytes, np.uint8)
    _backend().download(result, address)
    return result


def _filling():
    """A call that writes the first word of its second argument all over the first."""
    text = """extern "C" __global__ __launch_bounds__(4) void KERNEL_NAME(i32* a, const i32* b) { a[THREAD] = *b; }"""
    (kernel,) = _backend().load([text])
    return lambda target, source: GpuLaunch(kernel, 1, 4, [target, source])


def _holding(byte, nbytes=16):
    address = Address(_backend().allocate(nbytes))
    _backend().fill(address, byte, nbytes)
    return address


def training_matches_the_cpu():
    def loss_fn(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(80, 5))
    x, y, results = _RNG.standard_normal((6, 3, 5, 4), np.float32), _RNG.integers(5, size=6), []
    for device in ("cpu", "cuda"):
        twin = copy.deepcopy(model)
        trainer = gk.Trainer(twin, loss_fn, optim.SGD(twin.parameters(), 0.1), device=device)
        values = [trainer.step(x, y), trainer.step(-x, y)]
        for _ in range(2):
            values.append(trainer.forward(x, y))
            trainer.backward()
            values += [parameter.grad for parameter in twin.parameters()]
            trainer.update()
        profile = trainer.profile(x, y)
        with pytest.raises(IndexError):
            trainer.step(x, y + 5)
        results.append([np.asarray(value) for value in (*values, *twin.state_dict().values())])
    for expected, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, equal_nan=False)
    assert {kernel.seconds for kernel in profile.kernels} == {0.001}


def backward_passes_find_what_their_own_host_calls_saved():
    x, dx = (input_node((5,), gk.float32, Input(role)) for role in (None, "gradient"))
    y = host_call("sort", lambda arrays: np.sort(arrays[0]), [neg(x)], x.shape, x.dtype)
    graph = Graph([Phase([neg(y)]), Phase(writes={dx: mul(x, y)})], saves=True)
    program = Program(graph, [x], {}, gk.Device("cuda"), Arena())
    passes = [(_RNG.standard_normal(5, np.float32), program.new_saved()) for _ in range(2)]
    for array, saved in passes:
        assert np.array_equal(program.run([array], 0, saved)[0].array, -np.sort(-array))
    for array, saved in passes * 2:
        with program.bound({dx: Storage.wrap(result := np.empty(5, np.float32), exposed=True)}):
            program.run((), 1, saved)
        assert np.array_equal(result, array * np.sort(-array))


def pending_passes_keep_their_own_sizes():
    scope = SizeScope()
    shape = (scope.symbol(5),)
    x, dx = input_node(shape, gk.float32, Input(None)), input_node((), gk.float32, Input("gradient"))
    y = host_call("sort", lambda arrays: np.sort(arrays[0]), [neg(x)], x.shape, x.dtype)
    total = reshape(reduce("sum", mul(x, y), [0]), ())
    graph = Graph([Phase([neg(y)]), Phase(writes={dx: total})], saves=True, scope=scope)
    program = Program(graph, [x], {}, gk.Device("cuda"), Arena())
    passes = [(_RNG.standard_normal(length, np.float32), program.new_saved()) for length in (5, 3000, 1, 700)]
    for array, saved in passes:
        assert np.array_equal(program.run([array], 0, saved, array.shape)[0].array, -np.sort(-array))
    for array, saved in passes * 2:
        with program.bound({dx: Storage.wrap(result := np.empty((), np.float32), exposed=True)}):
            program.run((), 1, saved)
        np.testing.assert_allclose(result, array @ np.sort(-array), atol=1e-3)


def queued_runs_keep_their_own_sizes_and_share_one_graph():
    function = gk.compile(lambda x: (x - x[:, -1:]).T / x.shape[0], device="cuda", dynamic=True)
    arrays = [_RNG.standard_normal(shape, np.float32) for shape in ((40, 70), (1, 1), (33, 9), (33, 9), (2, 700))]
    results = [function(arrays[0])]
    with mock.patch.object(_backend(), "record", side_effect=AssertionError):
        results += map(function, arrays[1:])
    for x, result in zip(arrays, results, strict=True):
        np.testing.assert_allclose(result.numpy(), (x - x[:, -1:]).T / len(x), atol=1e-6)
    assert {kernel.seconds for kernel in function.profile(arrays[2]).kernels} == {0.001}


def casts_saturate_and_nan_becomes_zero_as_in_opencl():
    def casts(x, y):
        return [z.to(dtype) for z in (x, y) for dtype in (gk.int32, gk.int64)]

    x = gk.tensor(np.array([np.nan, np.inf, -np.inf, -2.7]))
    for result in map(np.asarray, gk.compile(casts, device="cuda")(x.float(), x)):
        assert result.tolist() == [0, np.iinfo(result.dtype).max, np.iinfo(result.dtype).min, -2]


def uploads_that_lap_the_staging_ring_arrive_whole():
    sources = [_RNG.integers(256, size=size, dtype=np.uint8) for size in (3, 20_000_001, 700, 25_000_000, 5)]
    targets = [Address(_backend().allocate(source.size + 7), 7) for source in sources]
    for target, source in zip(targets, sources, strict=True):
        _backend().upload(target, source)
        source += 1
    for target, source in zip(targets, sources, strict=True):
        assert np.array_equal(_downloaded(target, source.size), source - 1)


def a_change_leaves_queued_replays_alone():
    fill, first, second = _filling(), _holding(0), _holding(0)
    recording = _backend().record([fill(first, _holding(1))])
    recording.replay()
    recording.change(0, fill(second, _holding(2)))
    recording.replay()
    del recording
    assert (set(_downloaded(first, 16)), set(_downloaded(second, 16))) == ({1}, {2})


def a_buffer_is_freed_only_after_the_work_that_uses_it():
    target = _holding(0)
    _backend().copy(target, _holding(9, 60 << 20), 16)  # too large to stay on the free list
    _backend().allocate(1)
    assert set(_downloaded(target, 16)) == {9}


def running_out_of_memory_can_be_recovered_from():
    with pytest.raises(OutOfMemoryError, match="Stand-in 0 has no room for 200 MB"):
        gk.zeros(50_000_000).to("cuda")
    assert np.asarray(gk.ones(3).to("cuda")).tolist() == [1, 1, 1]


def threads_keep_their_own_context():
    fill = _filling()

    def work(number):
        driver.cuCtxPushCurrent(driver.CUcontext(number))
        target = _holding(0)
        _backend().record([fill(target, _holding(number))]).replay()
        return int(_downloaded(target, 16)[0]), int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 40))) == [(n, n) for n in range(1, 40)]
    assert int(driver.cuCtxGetCurrent()[1]) == 0


def a_forked_child_never_calls_the_driver():
    recording = _backend().record([_filling()(_holding(0), _holding(1))])
    if not (child := os.fork()):
        try:
            recording.replay()
        except UsageError:
            del recording
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def dropped_graphs_are_destroyed():
    recording = _backend().record([_filling()(_holding(0), _holding(1))])
    assert recording.timed() == [0.001]
    del recording
    gc.collect()
    _backend().finish()
    assert ctypes.CDLL("libcuda.so.1").graph_handles_alive() == 0


def dropped_kernels_are_unloaded_after_their_last_run():
    target = _holding(0)
    _backend().record([_filling()(target, _holding(7))]).replay()
    _backend()._latest = LruCache(_backend()._latest.capacity)
    gc.collect()
    assert set(_downloaded(target, 16)) == {7}
    assert ctypes.CDLL("libcuda.so.1").modules_alive() == 0


def a_kernels_own_limit_of_threads_is_obeyed():
    x = _RNG.normal(size=(9, 301)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAKE_KERNEL_THREADS", "16")
        result = gk.compile(lambda x: (x * x).sum(1), device="cuda")(x)
        np.testing.assert_allclose(result.numpy(), (x * x).sum(1), rtol=1e-5)


def a_fault_names_the_call():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAKE_FAULT", "1")
        with pytest.raises(DeviceError, match="cuStreamSynchronize failed with CUDA_ERROR_LAUNCH_FAILED"):
            _backend().finish()


def run(names):
    """Prints the failures."""
    load_twins_too()
    failures = {}
    for name in names:
        try:
            globals()[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
