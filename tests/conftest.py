import os
import signal
import tempfile

import pytest

# Set before gradkiln is imported: tests keep off the user's kernel cache, and run on an arena full of NaN.
if "GRADKILN_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="gradkiln-tests-")
    os.environ["GRADKILN_CACHE"] = _cache.name
os.environ.setdefault("GRADKILN_DEBUG", "poison")
os.environ.setdefault("POCL_DEVICES", "pthread pthread")
os.environ.setdefault("POCL_CACHE_DIR", os.path.join(os.environ["GRADKILN_CACHE"], "pocl"))
if os.environ.get("TEST_THOROUGHNESS", "1") == "1":  # small cases spend their time in PoCL's optimiser
    os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
# A shell starts its background jobs with Ctrl-C ignored, and they pass that on.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    import gradkiln as gk

    gk.manual_seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # its threads spin, which is very slow beside another test process
