from hypothesis import given
from hypothesis import strategies as st

from tp_mtlasso.calibration.memory.waiting import MemoryUse, grant_claims

SIZES = st.dictionaries(st.integers(0, 5), st.floats(1, 100), min_size=1)


@given(st.lists(st.tuples(SIZES, st.floats(0, 1000)), max_size=6))
def test_what_is_held_fits_at_every_moment_of_a_site(sites):
    held = {}
    for sizes, room in sites:
        claims = grant_claims(MemoryUse, sizes, held, room)
        # Batches move on one at a time, so each may hold its old size or its new one.
        assert sum(max(size, held.get(claim, 0)) for claim, size in claims.items()) <= room + 1e-9
        assert all((MemoryUse.OUTPUTS, n) in claims for use, n in claims if use is MemoryUse.DENSE)
        held = claims


def test_room_for_two_passes_lets_both_wait():
    assert len(grant_claims(MemoryUse, {0: 8.0}, {}, 16)) == len(MemoryUse)
    assert (MemoryUse.DENSE, 0) not in grant_claims(MemoryUse, {0: 8.0}, {}, 15)


def test_an_idle_slim_pass_stays_before_a_dense_one_that_could_leave_notes():
    claims = grant_claims(MemoryUse, {0: 8.0}, {(MemoryUse.SLIM, 1): 8.0}, 18)
    assert claims.keys() == {(MemoryUse.OUTPUTS, 0), (MemoryUse.SLIM, 0), (MemoryUse.SLIM, 1)}
