"""A library's model is traced again for the changes that its code can see, and for no others."""

import functools
import gc
import logging
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from oracle import agree
from torch_architectures import hub, lora

import gradkiln as gk
from gradkiln.jit.cache import TraceCache


@pytest.mark.libraries
def test_unrelated_events_cause_no_trace_and_real_changes_are_seen(monkeypatch, tmp_path):
    traces, specialize = [], TraceCache._specialize
    monkeypatch.setattr(TraceCache, "_specialize", lambda *arguments: traces.append(1) or specialize(*arguments))
    model, _, batch = lora("llama", "CausalLM")
    compiled = gk.compile(model.eval())

    def check():
        loss = compiled(**batch).loss
        agree(loss, model(**batch).loss)
        return loss.item()

    check()
    first, count = check(), len(traces)
    for event in (
        lambda: logging.getLogger("another.logger").setLevel(logging.INFO),
        lambda: hub("bert", "MaskedLM"),
        lambda: model.save_pretrained(tmp_path),
        lambda: model(**batch).loss.backward(),
        lambda: model.train().eval(),
        model.zero_grad,
        gc.collect,
    ):
        event()
        assert (check(), len(traces)) == (first, count)

    with model.disable_adapter():
        assert check() != first
    assert check() == first
    model.config.output_hidden_states = True
    with torch.no_grad():
        agree(compiled(**batch).hidden_states[-1], model(**batch).hidden_states[-1])


class Settings:
    """Finds its attributes by computed names, as the configurations of transformers do."""

    aliases: ClassVar = {"gain": "scale"}

    def __init__(self):
        self.scale, self.other = 2.0, 5.0

    def __getattribute__(self, name):
        return super().__getattribute__(name if name == "aliases" else self.aliases.get(name, name))


class Layer(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.settings, self.key = read, Settings(), "scale"
        self.adapters = torch.nn.ModuleDict({"a": torch.nn.Tanh(), "b": torch.nn.Softplus()})
        self.active, self.table = ["a"], {"scale": 3.0}
        self.plain = SimpleNamespace(scale=2.0, other=5.0)
        self.cached = functools.lru_cache(lambda key: self.table[key])

    def forward(self, x):
        return self.read(self, x)


def fills_a_cache(layer, x):
    if not hasattr(layer, "mask"):
        layer.mask = torch.arange(3.0)
    return x * layer.mask


# Each is what the code computes, and a change that must show in the next call.
CHANGES = {
    "an attribute behind an alias": (
        lambda m, x: x * m.settings.gain,
        lambda m, patch: setattr(m.settings, "scale", 4.0),
    ),
    "a name that a branch gives to getattr": (
        lambda m, x: x * getattr(m.plain, "other" if m.active else "scale"),
        lambda m, patch: setattr(m.plain, "other", 4.0),
    ),
    "a name that a branch gives to object's own method": (
        lambda m, x: x * object.__getattribute__(m.plain, "other" if m.active else "scale"),
        lambda m, patch: setattr(m.plain, "other", 4.0),
    ),
    "a name that a branch gives to the bound method": (
        lambda m, x: x * m.plain.__getattribute__("other" if m.active else "scale"),
        lambda m, patch: setattr(m.plain, "other", 4.0),
    ),
    "a key that a branch gives to get": (
        lambda m, x: x * m.table.get("scale" if m.active else "other"),
        lambda m, patch: m.table.update(scale=9.0),
    ),
    "the table of aliases": (
        lambda m, x: x * m.settings.gain,
        lambda m, patch: patch.setitem(Settings.aliases, "gain", "other"),
    ),
    "the name for getattr": (lambda m, x: x * getattr(m.settings, m.key), lambda m, patch: setattr(m, "key", "other")),
    "an attribute that was missing": (
        lambda m, x: x * getattr(m.settings, f"{m.key}_factor", 1.5),
        lambda m, patch: setattr(m.settings, "scale_factor", 7.0),
    ),
    "a layer that is picked by name": (
        lambda m, x: sum(m.adapters[name](x) for name in m.active),
        lambda m, patch: m.active.append("b"),
    ),
    "a cleared cache": (
        lambda m, x: x * m.cached("scale"),
        lambda m, patch: (m.table.update(scale=9.0), m.cached.cache_clear()),
    ),
    "a tensor that the first call cached": (fills_a_cache, lambda m, patch: m.mask.add_(1)),
    "a patched function of PyTorch": (
        lambda m, x: torch.nn.functional.gelu(x),
        lambda m, patch: patch.setattr(torch.nn.functional, "gelu", torch.sin),
    ),
    "a function that a layer calls": (
        lambda m, x: m.adapters["b"](x),
        lambda m, patch: patch.setattr(torch.nn.functional, "softplus", lambda x, *options: x.cos()),
    ),
    "a patched class": (
        lambda m, x: m.adapters["a"](x),
        lambda m, patch: patch.setattr(torch.nn.Tanh, "forward", lambda self, x: x.exp()),
    ),
    "a patched instance": (
        lambda m, x: m.adapters["a"](x),
        lambda m, patch: setattr(m.adapters["a"], "forward", torch.exp),
    ),
    "a backend's flag": (
        lambda m, x: x * (2 if torch.backends.cudnn.deterministic else 3),
        lambda m, patch: patch.setattr(torch.backends.cudnn, "deterministic", True),
    ),
    "a patched getter": (
        lambda m, x: x * (2 if torch.is_autocast_enabled("xpu") else 3),
        lambda m, patch: patch.setattr(torch, "is_autocast_enabled", lambda kind: kind == "xpu"),
    ),
    "a flag in Python": (
        lambda m, x: x * (2 if torch.backends.mha.get_fastpath_enabled() else 3),
        lambda m, patch: patch.setattr(torch.backends.mha, "_is_fastpath_enabled", False),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_libraries_read_in_roundabout_ways_is_guarded(name, monkeypatch):
    traces, specialize = [], TraceCache._specialize
    monkeypatch.setattr(TraceCache, "_specialize", lambda *arguments: traces.append(1) or specialize(*arguments))
    # Importing PyTorch's test records freezes its backends' flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "flags_frozen", lambda: False)
    (read, change), x = CHANGES[name], torch.randn(3)
    compiled = gk.compile(layer := Layer(read))
    before = [compiled(x) for _ in range(4)][-1]
    agree(before, layer(x))
    assert len(traces) <= 2
    change(layer, monkeypatch)
    after = compiled(x)
    agree(after, layer(x))
    assert not torch.allclose(before, after)
