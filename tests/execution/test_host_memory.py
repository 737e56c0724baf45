"""The garbage collector's pause, which several threads may ask for at once."""

import gc

import pytest

from openmmtorchop._host_memory import no_collections


@pytest.mark.parametrize("is_on", [True, False])
def test_overlapping_pauses_last_until_both_end(is_on):
    first, second = no_collections(), no_collections()
    (gc.enable if is_on else gc.disable)()
    try:
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert not gc.isenabled()
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
