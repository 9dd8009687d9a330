"""With `base=`, a checkpoint leaves out exactly the frozen weights that the base still has."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from spola.checkpoint import Checkpoints, export_model
from spola.checkpoint.reader import Reader
from spola.compat.dtensor import local
from spola.storage import Folder
from tests.checkpoint.models import on_first_rank
from tests.parallel.models import loaded, own_part, tiny_config

EXPERTS, NORM, HEAD = "model.layers.1.mlp.experts.gate_up_proj", "model.norm.weight", "lm_head.weight"


@pytest.mark.ranks(2)
def test_a_weight_that_changed_before_or_after_it_was_frozen_is_saved(tmp_path):
    torch.manual_seed(0)
    expected = AutoModelForCausalLM.from_config(tiny_config()).requires_grad_(False)
    on_first_rank(lambda: expected.save_pretrained(tmp_path / "base", is_main_process=True))
    base = str(tmp_path / "base")

    def stored(step):
        return {key[6:] for key in Reader(Folder(checkpoints.path(step))).tensors if key.startswith("model/")}

    model = loaded(base, tiny_config()).requires_grad_(False)
    with Checkpoints(tmp_path / "run", base=base) as checkpoints:
        checkpoints.save(1, model, wait=True)
        for each in (model, expected):
            each.get_parameter(NORM).add_(1)
            each.get_parameter(HEAD).data.mul_(2)
        if dist.get_rank() == 1:  # One number of one rank's last expert.
            local(model.get_parameter(EXPERTS))[-1, 3, 5] = 9
        expected.get_parameter(EXPERTS)[-1, 3, 5] = 9
        checkpoints.save(2, model, wait=True)
    assert (stored(1), stored(2)) == (set(), {EXPERTS, NORM, HEAD})

    on_first_rank(export_model, checkpoints.path(2), tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=0)
    resumed = loaded(base, tiny_config()).requires_grad_(False)
    for step, reference in ((2, expected), (1, AutoModelForCausalLM.from_pretrained(base))):
        Checkpoints(tmp_path / "run", base=base).resume(resumed, step=step)
        for name, parameter in resumed.named_parameters():
            assert torch.equal(*own_part(parameter, reference.get_parameter(name))), (step, name)
