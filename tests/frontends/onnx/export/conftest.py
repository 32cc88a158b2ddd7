import pytest
from onnx_export import Saved

import gradkiln as gk


@pytest.fixture
def export(tmp_path):
    def export(model, *examples, **options):
        gk.onnx.save(model, tmp_path / "model.onnx", *examples, **options)
        return Saved(tmp_path / "model.onnx")

    return export
