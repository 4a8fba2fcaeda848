import pytest

from tbsg.data.annotations import Query
from tbsg_export.improve import _compare

HIT, MISS = [(0, 10, 1)], [(20, 30, 1)]


@pytest.mark.parametrize(("before", "after", "switches"), [(4, 4, False), (6, 2, False), (4, 5, False), (2, 8, True)])
def test_only_a_clear_gain_switches(before, after, switches):
    """The old model finds the first videos' moments, and the new one the last's."""
    queries = [Query(str(n), f"video {n}", "a door", ((0, 10),), None, "") for n in range(10)]
    old = {str(n): HIT if n < before else MISS for n in range(10)}
    report = _compare(queries, old, {str(n): HIT if n >= 10 - after else MISS for n in range(10)})
    assert (report.before["R1@0.5"], report.after["R1@0.5"], report.switched) == (10 * before, 10 * after, switches)
