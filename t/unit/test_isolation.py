from hypothesis import given, settings
from hypothesis import strategies as st

from celery_batches.core.isolation import Search
from celery_batches.core.outage import Health


def isolate(size, bad):
    """Return the requests that fail, and the number of extra runs."""
    search, failed, runs = Search(size), set(), 0
    search.record(Health.FAILED, list(range(size)))
    while search:
        part, runs = search.take(), runs + 1
        if bad.isdisjoint(part):
            search.record(Health.PASSED, [])
        elif len(part) > 1 and search.may_split:
            search.record(Health.FAILED, part)
        else:
            failed.update(part)
            search.record(Health.FAILED, [])
    return failed, runs


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 499), min_size=1, max_size=12))
def test_exactly_the_bad_requests_fail(bad):
    failed, runs = isolate(500, bad)
    assert failed == bad
    assert runs <= 18 * len(bad)


def test_a_long_run_of_bad_requests_does_not_take_the_rest_with_it():
    for bad in (set(range(100)), set(range(200, 300)), set(range(0, 500, 5))):
        assert isolate(500, bad)[0] == bad


def test_an_outage_costs_a_bounded_number_of_runs():
    for size, most in ((500, 90), (10_000, 130)):
        failed, runs = isolate(size, set(range(size)))
        assert len(failed) == size
        assert runs <= most
