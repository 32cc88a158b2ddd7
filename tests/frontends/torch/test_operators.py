"""PyTorch's own OpInfo records, compiled."""

import pytest
from oracle import sample
from torch_records import OUTSIDE, float32_operators, judge, operators

pytestmark = pytest.mark.filterwarnings("ignore")

_SHAPE_FROM_DATA = "argwhere masked_select nonzero tensor_split unique unique_consecutive"
_PYTHON_RESULT = "allclose equal item"
_ONLY_ON_CUDA = (
    "jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary jiterator_binary_return_by_ref "
    "jiterator_unary"
)
_IN_UINT64 = "hash_tensor"
_ON_HOST = (
    "_segment_reduce.lengths _segment_reduce.offsets special.hermite_polynomial_h special.hermite_polynomial_he "
    "special.laguerre_polynomial_l special.legendre_polynomial_p"
)
# The verdict on each record that does not agree in the three samples that are tried here.
SHORTFALLS = {
    **dict.fromkeys(f"{_SHAPE_FROM_DATA} {_PYTHON_RESULT} {_ONLY_ON_CUDA} {_IN_UINT64}".split(), "refused"),
    **dict.fromkeys(_ON_HOST.split(), "host call"),
    # Older releases lack this record.
    **dict.fromkeys({"nn.functional.interpolate.inter-area"} & operators().keys(), "host call"),
}


@pytest.mark.parametrize("name", sample(operators(), 80))
def test_an_operator_agrees_with_pytorch(name):
    verdict, cause = judge("operators", name, limit=3)
    assert verdict == SHORTFALLS.get(name, "agrees"), cause


def test_the_lists_name_only_records_that_exist():
    assert SHORTFALLS.keys() <= operators().keys()
    named = {name for patterns in OUTSIDE.values() for name in patterns.split() if "*" not in name}
    assert named - {"qr"} <= float32_operators().keys()  # Newer releases have dropped that one.
