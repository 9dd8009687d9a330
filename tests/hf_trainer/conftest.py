import pytest

from tests.hf_trainer.trainers import save_model
from tests.ranks import Ranks


@pytest.fixture(scope="package")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def on():
    """`on(size)` gives ranks on Gloo, as accelerate leaves them. They import TRL once."""
    groups = {}
    yield lambda size: groups.get(size) or groups.setdefault(size, Ranks(size))
    for ranks in groups.values():
        ranks.close()
