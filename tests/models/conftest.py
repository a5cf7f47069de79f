import functools

import pytest

from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, seed, **config)` is a folder that tests share, and must not change."""

    @functools.cache
    def save(family="t5", seed=0, **config):
        return save_tiny(tmp_path_factory.mktemp(family), family, seed, **config)

    return save
