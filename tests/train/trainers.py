"""The one way in which tests build a trainer."""

from spola.train.settings import Settings
from spola.train.step import trainer
from tests.parallel.models import tiny_config


def make_trainer(config=None, **flags):
    """As `spola train` with these flags would, on the ranks at hand. Without `model`, the weights are drawn."""
    return trainer.make_trainer(Settings(device="cpu", **flags), config or tiny_config())
