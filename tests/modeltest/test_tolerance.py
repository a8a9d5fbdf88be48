import math
from itertools import permutations

from hypothesis import given
from hypothesis import strategies as st

from nes_systest.modeltest.tolerance import remove_rows_within_tolerance
from nes_systest.reporting.diff import RowDiff

ROWS = st.lists(st.tuples(st.integers(8, 12), st.integers(8, 12)), min_size=4, max_size=4)


@given(ROWS, ROWS)
def test_matching_is_maximum_over_all_permutations(expected, actual):
    def is_close(row, other):
        return all(math.isclose(a, b, rel_tol=0.12) for a, b in zip(row, other, strict=True))

    max_match_count = max(sum(map(is_close, expected, order)) for order in permutations(actual))
    missing, unexpected = ([tuple(map(str, row)) for row in rows] for rows in (expected, actual))
    diff = remove_rows_within_tolerance(RowDiff("ab", missing, unexpected), {0, 1}, 0.12)
    assert len(diff.missing) == len(diff.unexpected) == 4 - max_match_count


def test_tolerance_applies_only_to_finite_floats():
    def has_difference(missing, unexpected):
        return bool(remove_rows_within_tolerance(RowDiff("ab", [missing], [unexpected]), {0}, 0.01))

    assert not has_difference(("[1.001,nan]", "7"), ("[1,-nan]", "7"))
    assert has_difference(("1", "1000"), ("1", "1001"))
    assert has_difference(("('1.001',1)", "7"), ("('1.002',1)", "7"))
    assert has_difference(("inf", "7"), ("-inf", "7"))
    assert has_difference(("NULL", "7"), ("0", "7"))
