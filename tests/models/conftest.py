import functools
import shutil

import pytest

from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, seed, **config)` is a folder that tests share, and must not change."""

    @functools.cache
    def save(family, seed, **config):
        return save_tiny(tmp_path_factory.mktemp(family), family, seed, **config)

    return lambda family="t5", seed=0, **config: save(family, seed, **config)


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    """As `checkpoint`, but a copy in `tmp_path`, which the test may change."""

    def copy(*arguments, **config):
        shutil.copytree(checkpoint(*arguments, **config), tmp_path, dirs_exist_ok=True)
        return str(tmp_path)

    return copy
