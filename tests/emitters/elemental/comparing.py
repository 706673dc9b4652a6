import numpy as np


def assert_same(got, expected, what):
    """Any NaN matches any other, and the two zeros differ."""
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    same = np.where(np.isnan(expected), np.isnan(got), (got == expected) & (np.signbit(got) == np.signbit(expected)))
    assert same.all(), f"{what}: element {same.argmin()} is {got[~same][0]}, not {expected[~same][0]}"
