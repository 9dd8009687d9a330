"""The one way in which tests build a trainer."""

from spola.train.model.build import build_mesh, build_model
from spola.train.settings import Settings
from spola.train.step.trainer import Trainer
from tests.parallel.models import tiny_config


def make_trainer(config=None, **flags):
    """As `spola train` with these flags would, on the ranks at hand. Without `model`, the weights are drawn."""
    settings = Settings(device="cpu", **flags)
    mesh = build_mesh(settings)
    return Trainer(build_model(settings, config or tiny_config(), mesh), mesh, settings)
