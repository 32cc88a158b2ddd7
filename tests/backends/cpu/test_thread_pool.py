"""Worker threads, processes and float modes."""

import os

import numpy as np
import pytest
from oracle import normal, run_python

import gradkiln as gk
from gradkiln import _system, _topology

TRAINING = """
import numpy as np, gradkiln as gk
gk.manual_seed(0)
model = gk.nn.Sequential(gk.nn.Linear(200, 300), gk.nn.ReLU(), gk.nn.Linear(300, 1))
trainer = gk.Trainer(model, lambda model, x: model(x).square().mean(), gk.optim.SGD(model.parameters(), 0.01))
x = np.linspace(-1, 1, 20000).reshape(100, 200)
trainer.step(x)
"""
LOSS = TRAINING + "print(trainer.step(x).item())"


def test_it_runs_with_nothing_on_the_path_and_without_pytorch(tmp_path):
    code = LOSS + "\nimport sys; assert 'torch' not in sys.modules"
    assert float(run_python(code, PATH=str(tmp_path), GRADKILN_CACHE=str(tmp_path / "cache"))) < 1


def test_a_forked_child_takes_the_same_step():
    code = TRAINING + "import os\nchild = os.fork()\nloss = trainer.step(x).item()\n"
    code += "child and os.waitpid(child, 0)\nprint(loss, flush=True)"
    in_child, in_parent = run_python(code, GRADKILN_THREADS="3").split()
    assert in_child == in_parent


def test_many_short_launches_on_more_threads_than_cores():
    def function(x):
        for _ in range(10):
            x = x.t() - x.mean(0)
        return x

    x, compiled = normal(200, 200), gk.compile(function, device=gk.Device("cpu", 9))
    expected = gk.compile(function, device=gk.Device("cpu", 1))(x).numpy()
    assert all(np.array_equal(compiled(x).numpy(), expected) for _ in range(300))


def test_denormals_are_flushed_during_a_run_only():
    tiny = np.full(100_000, 1e-40, np.float32)
    assert not gk.compile(lambda x: x * 2)(tiny).numpy().any()
    assert (tiny * 2).all()


@pytest.mark.skipif(_system.usable_memory() < 12e9, reason="needs 5 GB of memory to spare")
def test_a_tensor_of_more_than_2_to_the_31_elements():
    x = np.zeros((33_000, 66_000), np.uint8)
    x[-1, -3], x[5, 7] = 9, 2
    total, last = gk.compile(lambda x: (x.sum(), x.flatten()[-4:] + 1))(x)
    assert (total.item(), last.tolist()) == (11, [1, 10, 1, 1])


def test_indices_are_64_bit():
    rows, columns = gk.arange(66_000)[:, None], gk.arange(33_000)
    total = gk.compile(lambda: (rows + columns).flatten()[-5:] + gk.arange(2**32 + 5)[-5:])()
    assert total.tolist() == [65_999 + 32_995 + 2**32 + 2 * i for i in range(5)]


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "4096"}, 2, 4096),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "8192"}, 1, 8192),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "77",
            },
            3,
            77,
        ),
        (
            "4:cpu:/\n3:memory:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1", "memory/memory.max": "9"},
            6,
            9,
        ),
    ],
)
def test_limits_obey_affinity_and_cgroups(membership, files, cores, memory, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_system, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(_topology, "_DEVICES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(6), raising=False)
    monkeypatch.delenv("GRADKILN_THREADS", raising=False)
    assert (gk.Device("cpu").threads, _system.usable_memory()) == (cores, memory)


def test_the_thread_count_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("GRADKILN_THREADS", "7")
    assert (gk.Device("cpu").threads, gk.Device("auto", 2).threads) == (7, 2)
    monkeypatch.setenv("GRADKILN_THREADS", "many")
    with pytest.raises(gk.Error, match="GRADKILN_THREADS"):
        gk.compile(gk.exp)(np.ones(1))


@pytest.mark.parametrize("stage", ["graph", "lowered", "plan", "source", "assembly"])
def test_debug_stages_print(stage, monkeypatch, capsys):
    monkeypatch.setenv("GRADKILN_DEBUG", stage)
    gk.compile(lambda x: x * (0.123 + len(stage) + ord(stage[0])))(np.ones(3))
    assert f"--- gradkiln {stage} ---" in capsys.readouterr().err


def test_code_and_its_constants_stay_together_in_a_scattered_address_space():
    code = """
        import mmap, numpy as np, gradkiln as gk
        squash = gk.compile(lambda x: (x * 1.5).tanh())
        squash(np.ones(3))
        untouched, pages = np.empty(3 << 30, np.uint8), [mmap.mmap(-1, 4096) for _ in range(20000)]
        pages[0].close()
        print(round(squash(np.ones(4)).sum().item(), 3))
    """
    assert run_python(code) == "3.621"


def test_many_shapes_share_a_few_places_for_packed_weights():
    model = gk.nn.Sequential(gk.nn.Conv2d(8, 40, 3), gk.nn.BatchNorm2d(40)).eval()
    function, batches = gk.compile(model, dynamic=False), [normal(n, 8, 9, 9) for n in range(1, 7)]
    first = [function(x).numpy() for x in batches]
    for x, expected in [*zip(batches, first, strict=True)] * 2:
        np.testing.assert_array_equal(function(x).numpy(), expected)
    programs = [function._function.prepare("call", (x,), {}).program for x in batches]
    assert len({program._executable._derived_arena for program in programs}) == 4


def test_importing_loads_neither_llvm_nor_the_compiler():
    code = "import sys, gradkiln; print(any(x.startswith(('llvmlite', 'gradkiln.compiler')) for x in sys.modules))"
    assert run_python(code) == "False"


@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_a_call_like_the_last_is_still_told_apart_by_type_order_and_what_it_reads():
    scale = 2
    function = gk.compile(lambda x: x * scale)
    x = np.arange(6).reshape(2, 3)
    for argument in (x, x, x.astype(np.int32), x.astype(">i4"), x + 0.5, (x + 0.5).T, x.T.copy(), gk.tensor(x), x):
        for scale in (2, 2, 3):
            assert function(argument).tolist() == (np.asarray(argument) * scale).tolist()
