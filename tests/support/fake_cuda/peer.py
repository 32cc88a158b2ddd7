"""A pytest plugin under which PyTorch's CPU tensors count as being on the stand-in's card."""

import os
from functools import cache

import pytest


@pytest.fixture(scope="session", autouse=True)
def tensors_on_the_card():
    import gradkiln as gk
    from fake_cuda import load_twins_too
    from gradkiln.frontends.torch import backend, function, graph_program
    from gradkiln.tensors import torch_storage

    @cache
    def card_of(device):
        card = gk.Device("cuda")
        card._backend.share_with(lambda: 0, lambda: None)
        return card

    os.environ["FAKE_PEER"] = "1"
    load_twins_too()
    for module in (torch_storage, backend, function, graph_program):
        module.card_of = card_of
