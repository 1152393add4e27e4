import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """A trainer collects garbage when it starts, and would spend most of a test walking the imported libraries."""
    gc.freeze()
    yield
    gc.unfreeze()
