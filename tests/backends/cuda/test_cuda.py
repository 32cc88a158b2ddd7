"""CUDA without a GPU: kernels go through NVRTC, and the backend runs on a stand-in for the driver."""

import ctypes.util
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fake_cuda
import pytest
from cuda_kernels import CARDS, record_kernels, usage_of, workload_kernels
from oracle import THOROUGHNESS, run_python, sample
from paths import SUPPORT
from records import RECORDS

import gradkiln as gk
from benchmarks.workloads import WORKLOADS
from gradkiln._errors import DeviceError
from gradkiln.backends.gpu.c_expressions import CExpressions
from gradkiln.backends.gpu.dialects import CUDA
from gradkiln.backends.gpu.render import render
from gradkiln.loops.builder import Builder
from gradkiln.loops.values import index_value, within

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|records)")

from gradkiln.backends.cuda.compiler import Compiler  # noqa: E402

SCENARIOS = re.findall(r"^def ([a-z]\w+)\(\)", Path(fake_cuda.__file__).with_name("scenarios.py").read_text(), re.M)
EMPTY_KERNEL = 'extern "C" __global__ void nothing() {}'


def on_cards(names):
    """The usual run takes the cards in turn."""
    pairs = [(name, card, index) for index, name in enumerate(names) for card in CARDS]
    return [(name, card) for name, card, index in pairs if THOROUGHNESS > 1 or card == list(CARDS)[index % len(CARDS)]]


def compile_without_spills(kernels, capability):
    with ThreadPoolExecutor(2) as pool:
        usages = list(pool.map(partial(usage_of, compiler=Compiler(capability)), kernels))
    products = [
        (algorithm.tiling, usage) for algorithm, usage in zip(kernels.values(), usages, strict=True) if algorithm
    ]
    assert [(tiling, usage) for tiling, usage in products if usage.spilled_bytes or usage.stack_bytes] == []


@pytest.mark.parametrize(("name", "capability"), on_cards(sample(RECORDS, 60)))
def test_operators_compile(name, capability):
    compile_without_spills(record_kernels(RECORDS[name], capability), capability)


@pytest.mark.parametrize(("name", "capability"), on_cards(WORKLOADS if THOROUGHNESS > 1 else ["convnet", "lstm"]))
def test_workloads_compile_and_their_products_spill_no_registers(name, capability):
    kernels = workload_kernels(name, capability)
    products, others = ([text for text in kernels if bool(kernels[text]) == wanted] for wanted in (True, False))
    assert products
    compile_without_spills({text: kernels[text] for text in sample(products, 2) + sample(others, 8)}, capability)


@pytest.mark.parametrize(("name", "capability"), on_cards(WORKLOADS if THOROUGHNESS > 1 else ["convnet"]))
def test_products_of_run_time_size_spill_no_registers(name, capability):
    kernels = workload_kernels(name, capability, dynamic=True)
    products, others = ([x for x in kernels if "isize" in x and bool(kernels[x]) == wanted] for wanted in (True, False))
    assert products
    compile_without_spills({text: kernels[text] for text in sample(products, 8) + sample(others, 16)}, capability)


def test_a_spill_would_be_seen():
    kernel = """extern "C" __global__ __launch_bounds__(1024, 2) void crowded(volatile f32* a) {
        f32 held[64];
        for (int i = 0; i < 64; ++i) held[i] = a[i];
        for (int i = 0; i < 64; ++i) a[i] = held[63 - i];
    }"""
    assert usage_of(kernel, Compiler(80)).spilled_bytes


def test_products_are_not_contracted_and_an_unknown_card_gets_ptx():
    (ptx,) = Compiler(990).images(['extern "C" __global__ void k(f32* a) { a[0] = a[1] * a[2] + a[3]; }'])
    assert f".target sm_{max(nvrtc.nvrtcGetSupportedArchs()[1])}".encode() in ptx
    assert b"mul.rn.f32" in ptx and b"fma.rn" not in ptx and ptx.endswith(b"\0")


def test_a_barrier_shows_what_other_threads_wrote():
    k = Builder()
    a, b, thread = k.argument(gk.float32), k.argument(gk.float32), k.threads(32)
    before = k.load(a, 0)
    k.barrier(all_memory=True)
    with k.when(within(thread, 1)):
        k.store(a, 0, before + before)
    k.barrier(all_memory=True)
    k.store(b, thread, before * k.load(a, 0))
    text = render(k.kernel, CUDA, CExpressions())
    assert b"ld.global" in Compiler(990).compile(text)[0].rpartition(b"bar.sync")[2]


def test_a_kernel_has_one_constant_array_for_each_type():
    k = Builder()
    target, thread = k.argument(gk.int64), k.threads(3)
    for number in range(10):
        k.store(target, thread + 3 * number, index_value(k.look_up([number % 2, 7, 5], thread)))
    assert re.findall("TABLE .*", render(k.kernel, CUDA, CExpressions())) == [
        "TABLE i32 table_i32[] = {0, 7, 5, 1, 7, 5};"
    ]


def test_the_disk_cache_keeps_architectures_apart(monkeypatch):
    images = [Compiler(capability).images([EMPTY_KERNEL]) for capability in CARDS]
    monkeypatch.delattr(Compiler, "compile")
    assert [Compiler(capability).images([EMPTY_KERNEL]) for capability in CARDS] == images
    assert images[0] != images[1]


def test_kernels_compile_after_the_main_thread_has_ended():
    printed = run_python(f"""
        import threading
        def compile():
            threading.main_thread().join()
            from gradkiln.backends.cuda.compiler import Compiler
            print(len(Compiler(80).images([{EMPTY_KERNEL!r}] * 2)))
        threading.Thread(target=compile).start()
    """)
    assert printed == "2"


def test_a_failed_compilation_shows_the_log():
    with pytest.raises(DeviceError, match=r'(?s)nvrtcCompileProgram failed.*"unheard_of" is undefined'):
        Compiler(80).images([EMPTY_KERNEL, "__global__ void k() { unheard_of(); }"])


@pytest.fixture(scope="module")
def on_stand_in(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    folder = fake_cuda.build_driver(tmp_path_factory.mktemp("driver"))
    paths = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    return partial(run_python, LD_LIBRARY_PATH=folder, PYTHONPATH=paths)


def test_the_backend_on_a_stand_in_driver(on_stand_in):
    # Those that train spend most of a minute in the C++ compiler.
    chosen = [*sample(SCENARIOS[:4], 4), *SCENARIOS[4:]]
    code = f"from fake_cuda import scenarios; scenarios.run({chosen})"
    failures = json.loads(on_stand_in(code, FAKE_CARDS="80"))
    assert not failures, "\n".join(failures.values())


def test_pytorchs_tensors_on_a_stand_in_card(on_stand_in):
    tests = SUPPORT.parent / "frontends/torch/test_gpu_tensors.py"
    chosen = [] if THOROUGHNESS > 1 else ["-k", "(fused and AdamW) or gaps or backend_of"]
    arguments = ["-p", "fake_cuda.peer", "-n", "0", "-q", "--tb=short", str(tests), *chosen]
    printed = on_stand_in(f"import pytest; pytest.main({arguments})", FAKE_CARDS="80")
    assert re.fullmatch(r"\d+ passed.*", printed.splitlines()[-1]), printed


def test_drivers_and_cards_that_do_not_suit(on_stand_in):
    _, major, minor = nvrtc.nvrtcVersion()
    with_cuda_12 = "cuda:0 Stand-in 0" if major == 12 else 'False DeviceError .*pip install.*extra "cuda12"'
    cases = [
        ("", "99000", "cuda", "False DeviceError 'cuInit failed with CUDA_ERROR_NO_DEVICE.*NVIDIA GPU"),
        ("80", "11080", "cuda", "False DeviceError .*runs CUDA up to 11.8.*Install a current NVIDIA driver"),
        ("35", "99000", "cuda", "False DeviceError .*compute capability 3.5, but NVRTC"),
        ("80 35", "99000", "cuda:1", "cuda:0 DeviceError .*compute capability 3.5, but NVRTC"),
        ("35 990", "99000", "cuda:1", "cuda:1 Stand-in 1"),
        # The PTX for an unknown card needs a driver that is as new as NVRTC. A cubin needs only its major version.
        ("990 80", f"{major}000", "cuda:1", f"cuda:{int(minor > 0)} Stand-in 1"),
        ("80", "12040", "cuda", with_cuda_12),
        ("61", "99000", "cuda", with_cuda_12),
    ]
    printed = on_stand_in(f"""
        import os
        from fake_cuda import show_outcome
        for os.environ["FAKE_CARDS"], os.environ["FAKE_VERSION"], name, _ in {cases}:
            show_outcome(name)
    """)
    for line, (*_, expected) in zip(printed.splitlines(), cases, strict=True):
        assert re.match(expected, line)


def test_missing_packages_are_named(on_stand_in):
    code = """
        import sys
        from unittest.mock import patch
        from fake_cuda import show_outcome
        sys.modules["cuda.bindings"] = None
        show_outcome("cuda")
        del sys.modules["cuda.bindings"]
        with patch("cuda.bindings.nvrtc.nvrtcVersion", side_effect=RuntimeError):
            show_outcome("cuda")
    """
    first, second = on_stand_in(code, FAKE_CARDS="80").splitlines()
    assert re.match("False MissingPackageError .*pip install cuda-bindings", first)
    assert re.match("False MissingPackageError .*pip install nvidia-cuda-nvrtc", second)
    for line in on_stand_in(code, FAKE_CARDS="80", FAKE_VERSION="12020").splitlines():
        assert re.match('False MissingPackageError .*nvidia-cuda-nvrtc-cu12.*extra "cuda12"', line)


def test_a_missing_driver_is_named():
    if ctypes.util.find_library("cuda"):
        pytest.skip("a CUDA driver is installed")
    with pytest.raises(DeviceError, match=r"(?s)cuInit found no CUDA driver.*Install a current NVIDIA driver"):
        gk.Device("cuda")
    assert gk.Device("auto").type != "cuda"
