"""Executors, MXNet's interface, single passes, ONNX's backend and the command line on a GPU."""

from oracle import gpu

import gradkiln as gk
from gradkiln.cli.main import main
from gradkiln.runtime import device as discovery

# The command line


def test_the_command_lists_devices_and_what_to_install(capsys, monkeypatch):
    device, find = gpu(), discovery._find

    def without_the_other_driver(type):
        if type != device.type:
            raise discovery.DeviceError("no driver.\nInstall one.")
        return find(type)

    monkeypatch.setattr(discovery, "_find", without_the_other_driver)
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
