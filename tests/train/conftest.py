import pytest

from spola.train.step.trainer import Trainer
from tests.train.runs import Runs, write_inputs


@pytest.fixture(scope="package")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def runs(inputs, tmp_path):
    return Runs(inputs, tmp_path / "out")


@pytest.fixture(scope="package")
def unbroken(inputs, tmp_path_factory):
    """The default run of `Runs`, never stopped. Tests only read it."""
    runs = Runs(inputs, tmp_path_factory.mktemp("unbroken"))
    runs.train()
    return runs


@pytest.fixture
def before_step(monkeypatch):
    """Makes the ranks that start from now on call `action(trainer)` before their nth step. Gives a way to undo that."""

    def plant(nth, action):
        step, calls = Trainer.step, iter(range(1, 10**9))

        def stepping(trainer, *args):
            if next(calls) == nth:
                action(trainer)
            return step(trainer, *args)

        monkeypatch.setattr(Trainer, "step", stepping)
        return monkeypatch.undo

    return plant
