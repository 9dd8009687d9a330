"""The trials before a run's first step, on new models, whose leaks are the smallest."""

import pytest
from torch import nn

from spola.train.step.probes import packing_leak, require_causal
from tests.architectures.tiny import tiny_config
from tests.train.test_objective import assert_same_gradients, make_examples, one_by_one, own_share, plain_model
from tests.train.trainers import make_trainer


@pytest.mark.parametrize("kind", ["jamba", "lfm2_moe"])
def test_the_least_leak_from_one_packed_example_to_the_next_is_found(kind):
    trainer = make_trainer(tiny_config(kind), balance="none")
    assert "lets a packed example see the one before it" in packing_leak(trainer)
    assert not trainer.objective.joins_samples


def _carry_state(model, *, takes_boundaries):
    """Adds a little of each token's embedding to the next one's, as a convolution does."""
    given = {}
    model.register_forward_pre_hook(
        lambda _, args, kwargs: given.update(seq_idx=kwargs.get("seq_idx")), with_kwargs=True
    )

    def mix(_module, _args, output):
        before = nn.functional.pad(output, (0, 0, 1, -1))
        if takes_boundaries and (example := given["seq_idx"]) is not None:
            before = before * (example == example.roll(1, 1))[..., None]
        return output + 0.1 * before

    model.get_input_embeddings().register_forward_hook(mix)


@pytest.mark.ranks(2, backend="spola")
def test_a_model_that_takes_boundaries_gets_them_and_packs():
    trainer, samples = make_trainer(optimizer="sgd", clip=0, balance="none"), make_examples()
    plain = plain_model(trainer.model.config)
    for model in (trainer.model, plain):
        _carry_state(model, takes_boundaries=True)
    assert packing_leak(trainer) is None
    loss = one_by_one(plain, samples)[0]
    loss.backward()
    assert trainer.step(own_share(samples), 0.0).loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(trainer, plain)


def test_a_model_that_ignores_boundaries_still_leaks():
    _carry_state((trainer := make_trainer()).model, takes_boundaries=False)
    assert packing_leak(trainer)


def test_a_model_whose_tokens_see_later_ones_is_refused():
    require_causal(trainer := make_trainer())
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, args, output: output + output.roll(-8, 1))
    with pytest.raises(ValueError, match="depend on later tokens"):
        require_causal(trainer)
