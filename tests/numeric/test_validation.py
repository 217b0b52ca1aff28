import numpy as np
import pytest

from mtdist import InputError
from mtdist._numeric.validation import NONE, make_range_rule


@pytest.mark.parametrize("value", [0.4, 5.1, np.nan, np.inf, "1", None])
def test_make_range_rule_rejects_values_outside_bounds(value):
    with pytest.raises(InputError, match="`slice_mm` must be a number from 0.5 to 5, got"):
        make_range_rule(0.5, 5).check("slice_mm", value)


def test_make_range_rule_includes_bounds():
    rule = make_range_rule(0, 100, integer=True) | NONE
    assert all(map(rule.allows, [0, np.int64(100), None])) and not rule.allows(1.0)
