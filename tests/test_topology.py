"""The default thread count, on made-up processors."""

import ctypes
import os
import struct
from types import SimpleNamespace

import pytest

import gradkiln as gk
from gradkiln import _system, _topology


def cores(count, threads=1, **facts):
    return [{"threads": threads, **facts}] * count


def write_sysfs(folder, processor):
    """Numbers the hyper-threads of a core consecutively, and gives the count of all."""
    files, atoms, first = {}, [], 0
    for core in processor:
        last = first + core["threads"] - 1
        for cpu in range(first, last + 1):
            own = {
                "topology/thread_siblings_list": f"{first}-{last}" if last > first else first,
                "cpu_capacity": core.get("capacity"),
                "cpufreq/cpuinfo_max_freq": core.get("clock"),
            }
            files.update({f"system/cpu/cpu{cpu}/{name}": text for name, text in own.items() if text is not None})
            atoms += [str(cpu)] * core.get("atom", False)
        first = last + 1
    for name, text in {**files, "cpu_atom/cpus": ",".join(atoms)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return first


@pytest.fixture
def default_threads(tmp_path, monkeypatch):
    def on(platform, allowed, quota="max"):
        (tmp_path / "membership").write_text("0::/")
        (tmp_path / "cpu.max").write_text(f"{quota} 100000")
        monkeypatch.setattr(_system, "_CGROUPS", tmp_path)
        monkeypatch.setattr(_system, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(_topology, "_DEVICES", tmp_path)
        monkeypatch.setattr(_topology, "sys", SimpleNamespace(platform=platform))
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed), raising=False)
        monkeypatch.delenv("GRADKILN_THREADS", raising=False)
        return gk.Device("cpu").threads

    return on


HYBRID = cores(6, 2, clock=4800, capacity=1024) + cores(8, clock=3800, capacity=1024, atom=True)
LOW_POWER = cores(2, clock=2500, capacity=1024, atom=True)
BIG_LITTLE = cores(4, capacity=380) + cores(3, capacity=870) + cores(1, capacity=1024)


@pytest.mark.parametrize(
    ("processor", "allowed", "quota", "expected"),
    [
        (cores(4), None, "max", 4),
        (cores(8, 2), None, "max", 8),
        (cores(2, 4), None, "max", 2),
        (cores(8, 2), [0, 1, 2, 3], "max", 2),
        (cores(8, 2), [1, 3, 5, 7], "max", 4),
        (cores(8, 2), None, 300000, 3),
        (cores(8, 2), None, 1200000, 8),
        (HYBRID, None, "max", 14),
        (HYBRID + LOW_POWER, None, "max", 14),
        (cores(2, 2) + cores(8, atom=True), None, "max", 10),
        (cores(4, 2, clock=5100) + cores(8, 2, clock=3300), None, "max", 12),
        (BIG_LITTLE, None, "max", 4),
        (BIG_LITTLE, [0, 1, 2], "max", 3),
        (cores(2, clock=3000) + cores(2, clock="<unknown>"), None, "max", 4),
        ([], [0, 1, 2], "max", 3),
    ],
)
def test_linux(processor, allowed, quota, expected, tmp_path, default_threads):
    count = write_sysfs(tmp_path, processor)
    assert default_threads("linux", allowed or range(count), quota) == expected


def test_linux_with_the_hyper_threads_numbered_last(tmp_path, default_threads):
    write_sysfs(tmp_path, cores(6))
    for cpu in range(6):
        (tmp_path / f"system/cpu/cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 3},{cpu % 3 + 3}\n")
    assert default_threads("linux", range(6)) == 3


@pytest.mark.parametrize(
    ("known", "expected"),
    [({b"hw.perflevel0.physicalcpu": 8, b"hw.physicalcpu": 12}, 8), ({b"hw.physicalcpu": 6}, 6), ({}, 12)],
)
def test_macos(known, expected, default_threads, monkeypatch):
    def sysctlbyname(name, count, *others):
        count[0] = known.get(name, 0)
        return 0 if name in known else -1

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert default_threads("darwin", range(12)) == expected


@pytest.mark.parametrize(("succeeds", "expected"), [(True, 5), (False, 10)])
def test_windows(succeeds, expected, default_threads, monkeypatch):
    def query(relation, records, length):
        records[:240], length[0] = struct.pack("<II40x", relation, 48) * 5, 240
        return succeeds

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(GetLogicalProcessorInformationEx=query))
    assert default_threads("win32", range(10)) == expected
