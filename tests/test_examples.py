"""The programs in examples/ learn what they say."""

import importlib
import inspect

import numpy as np
import pytest
from oracle import THOROUGHNESS

from examples import char_transformer, gan, style, yolo
from gradkiln.runtime.program import Program


def test_the_transformer_counts_on_and_compiles_once_for_generating(monkeypatch):
    programs, make = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *arguments: programs.append(1) or make(*arguments))
    assert char_transformer.main().startswith("forty-six, forty-seven, forty-eight, forty-nine, fifty-one, fifty-two")
    assert len(programs) == 2


def test_the_gan_covers_the_ring():
    x, y = gan.main().T
    assert np.abs(np.hypot(x, y) - gan.RADIUS).mean() < 0.25
    assert np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))[0].min() > len(x) / 20


def test_the_image_takes_on_the_style():
    losses = style.main()[1]
    assert losses[-1] < losses[0] / 50


def test_the_detector_finds_shapes_in_new_pictures():
    assert yolo.main() > 0.9


@pytest.mark.libraries
@pytest.mark.skipif(THOROUGHNESS == 1, reason="it downloads a model, and trains it twice for minutes")
@pytest.mark.parametrize(("name", "library"), [("distilbert", "transformers"), ("resnet", "timm")])
def test_a_pretrained_model_reaches_pytorchs_accuracy(name, library):
    pytest.importorskip(library)
    main = importlib.import_module(f"examples.finetune_{name}").main
    if not inspect.signature(main).parameters["folder"].default.exists():
        pytest.skip("the example's data are not installed")
    # Other random draws move the accuracy by a few points.
    assert main() > max(main(pytorch=True) - 0.04, 0.8)
