"""The disk cache: sharing, damage, privacy and the size limit."""

import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import altered
from oracle import THOROUGHNESS, agree, normal, run_python

import gradkiln as gk
from gradkiln import dnn
from gradkiln.backends import code_cache, eviction

LOSS = """
import numpy as np, gradkiln as gk
gk.manual_seed(0)
model = gk.nn.Linear(20, 30)
trainer = gk.Trainer(model, lambda model, x: model(x).square().mean(), gk.optim.SGD(model.parameters(), 0.01))
print([trainer.step(np.ones((10, 20))).item() for _ in range(2)])
"""
WITHOUT_COMPILER = "from gradkiln.backends.cpu import llvm\nllvm.object_code = None\n"
# Permissions would not stop root.
READ_ONLY = """
import errno, os
def refuse(*arguments, **options):
    raise OSError(errno.EROFS, "Read-only file system")
plain_open, os.utime, os.replace, os.unlink = os.open, refuse, refuse, refuse
os.open = lambda path, flags, *rest: refuse() if flags & (os.O_WRONLY | os.O_RDWR) else plain_open(path, flags, *rest)
"""
BLOCK, CODE = 4096, bytes(4000)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GRADKILN_CACHE_SIZE", raising=False)
    return tmp_path / "cache"


def key(number):
    return f"k{number:040x}"


def entries(root):
    return sorted(root.glob("*/*"))


def profile_a_product():
    a, b = normal(9, 30), normal(30, 4)
    dnn.Matmul(a.shape, b.shape).forward.choose(a, b, algorithms=dnn.Policy(strategy=dnn.Strategy.PROFILE))


def test_many_processes_fill_one_cache_that_is_then_reused_mended_and_read_only(root):
    count = 6 if THOROUGHNESS == 1 else 16
    racers = [subprocess.Popen([sys.executable, "-c", LOSS], stdout=subprocess.PIPE, text=True) for _ in range(count)]
    (losses,) = {racer.communicate(timeout=300)[0].strip() for racer in racers}
    assert [racer.returncode for racer in racers] == [0] * count
    assert run_python(READ_ONLY + WITHOUT_COMPILER + LOSS) == losses

    whole = [entry.read_bytes() for entry in entries(root)]
    damaged = [whole[0][:100], b"", whole[0], whole[3][:-1] + b"?"]
    for entry, contents in zip(entries(root), damaged, strict=False):
        entry.write_bytes(contents)
    assert run_python(READ_ONLY + LOSS) == losses
    assert [entry.read_bytes() for entry in entries(root)[:4]] == damaged
    assert run_python(LOSS) == losses
    assert [entry.read_bytes() for entry in entries(root)] == whole


def test_a_cache_that_cannot_be_made_is_no_obstacle(root):
    root.touch()
    agree(gk.compile(lambda x: x * 0.27182)(np.ones(3)), np.full(3, 0.27182))


def test_no_other_user_can_read_or_write_it_whatever_the_umask(root):
    before = os.umask(0)
    try:
        code_cache.write(key(0), CODE)
        profile_a_product()
    finally:
        os.umask(before)
    paths = [root, *root.rglob("*")]
    assert {"v1", "profiles"} < {path.name for path in paths}
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("folder", [".", "v1"])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(root, folder, mode):
    code_cache.write(key(0), CODE)
    assert code_cache.read(key(0)) == CODE
    (root / folder).chmod(mode)
    with pytest.warns(RuntimeWarning, match="can write to it. Set GRADKILN_CACHE") as warned:
        assert code_cache.read(key(0)) is None
        code_cache.write(key(1), CODE)
    assert len(warned) == len(entries(root)) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.filterwarnings("ignore:gradkiln does not use the cache")
@pytest.mark.parametrize("path", [".", "v1", f"v1/{key(0)}"])
def test_what_another_user_owns_is_not_trusted(root, path):
    code_cache.write(key(0), CODE)
    os.chown(root / path, 54321, -1)
    assert code_cache.read(key(0)) is None


def test_an_entry_that_others_can_write_or_that_is_no_plain_file_is_replaced(root):
    for number in range(3):
        code_cache.write(key(number), CODE)
    writable, linked, pipe = entries(root)
    writable.chmod(0o666)
    linked.symlink_to(linked.rename(root.parent / "elsewhere"))
    pipe.unlink()
    os.mkfifo(pipe)
    for number in range(3):
        assert code_cache.read(key(number)) is None
        code_cache.write(key(number), CODE)
        assert code_cache.read(key(number)) == CODE


def test_timings_that_others_can_write_are_not_trusted(root):
    profile_a_product()
    assert len(dnn.ProfileCache()) == 1
    next(root.glob("profiles/*")).chmod(0o666)
    assert len(dnn.ProfileCache()) == 0


def test_what_was_used_longest_ago_goes_first(root, monkeypatch):
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", str(8 * BLOCK))
    for number in range(8):
        code_cache.write(key(number), CODE)
    for number, entry in enumerate(entries(root)):
        os.utime(entry, (number, number))
    assert code_cache.read(key(0)) == CODE
    code_cache.write(key(8), CODE)
    assert [entry.name for entry in entries(root)] == list(map(key, [0, 4, 5, 6, 7, 8]))


def test_the_folders_are_seldom_listed(root, monkeypatch):
    listings, trim = [], eviction._trim
    monkeypatch.setattr(eviction, "_trim", lambda *arguments: listings.append(1) or trim(*arguments))
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", "400K")
    for number in range(200):
        code_cache.write(key(number), CODE)
        assert code_cache.read(key(number)) == CODE
    assert len(listings) == 5 and 75 <= len(entries(root)) <= 100


def test_the_limit_covers_all_that_is_stored_and_nothing_else(root, monkeypatch):
    def deep(x):
        for _ in range(60):
            x = x * 0.987 + 1
        return x

    gk.compile(deep)(np.ones(3))
    profile_a_product()
    code_cache.write("cuda" + "0" * 64, CODE)
    (root / "v1" / "tmpab_d1234.tmp").touch()
    assert {"k", "s"} < {entry.name[0] for entry in root.glob("v1/*")}
    (root / "v1" / "notes.txt").touch()
    for entry in entries(root):
        os.utime(entry, (0, 0))
    (root / eviction._TALLY).unlink()
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", "8K")
    code_cache.write(key(0), CODE)
    code_cache.write(key(1), CODE * 2)  # too large to keep
    assert [entry.name for entry in entries(root)] == [key(0), "notes.txt"]


def test_writers_that_share_a_small_cache_keep_to_its_limit(root, monkeypatch):
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", str(40 * BLOCK))

    def use(number):
        code_cache.write(key(number), CODE)
        return code_cache.read(key(number))

    # The lock belongs to the open file, so threads meet one another as processes do.
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(use, range(800))) <= {CODE, None}
    assert 0 < len(entries(root)) <= 40


def test_a_stopped_process_holds_nobody_up(root, monkeypatch):
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", str(4 * BLOCK))
    code_cache.write(key(0), CODE)
    with open(root / eviction._TALLY) as tally:
        fcntl.flock(tally, fcntl.LOCK_EX)
        for number in range(1, 9):
            code_cache.write(key(number), CODE)
        assert len(entries(root)) == 9
    code_cache.write(key(9), CODE)
    assert len(entries(root)) == 3


def test_the_limit_comes_from_the_environment(root, monkeypatch):
    for text, limit in {"": 2**30, "5000": 5000, "500M": 500 << 20, "1.5 GiB": 3 << 29, "2kb": 2048, "0": 0}.items():
        monkeypatch.setenv("GRADKILN_CACHE_SIZE", text)
        assert eviction.size_limit() == limit
    agree(gk.compile(lambda x: x * 0.16180)(np.ones(3)), np.full(3, 0.16180))
    assert not root.exists()
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", "-1")
    with pytest.raises(gk.Error, match="GRADKILN_CACHE_SIZE must be"):
        gk.compile(lambda x: x * 0.14142)(np.ones(3))


def test_an_opencl_driver_without_a_cache_gets_ours(root, monkeypatch):
    backend, x = pytest.importorskip("gradkiln.backends.opencl.backend"), normal(5)
    monkeypatch.setattr(backend, "has_src_build_cache", lambda device: False)
    monkeypatch.setenv("GRADKILN_DEBUG", "")
    written, write = [], code_cache.write
    monkeypatch.setattr(code_cache, "write", lambda *entry: written.append(entry[0]) or write(*entry))
    for _ in range(2):
        agree(gk.compile(gk.neg, device=altered())(x), -x)
    assert written == [entry.name for entry in entries(root)] and len(written) == 1
    write(written[0], b"what the driver refuses")
    agree(gk.compile(gk.neg, device=altered())(x), -x)
