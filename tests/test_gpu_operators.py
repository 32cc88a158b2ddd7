"""The operator table on a GPU backend."""

import pytest
from oracle import compare, gpu
from records import RECORDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|records)")


@pytest.mark.parametrize("name", RECORDS)
def test_agrees_with_pytorch(name):
    compare(RECORDS[name].function, *RECORDS[name].arrays, device=gpu(), eager=False)
