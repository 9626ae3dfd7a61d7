import gc
from contextlib import suppress

import pytest

from fedwin.loading import importing


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_found_even_if_an_import_fails(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with suppress(ImportError), importing():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
