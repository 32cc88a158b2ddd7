"""A library's model is traced again for the changes that its code can see, and for no others."""

import gc
import logging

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
