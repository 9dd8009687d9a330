import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from spola.bench.finetune import operations
from spola.bench.options import Finetune
from spola.cli import main
from spola.data import Batch
from tests.parallel.models import tiny_config


@pytest.mark.long
def test_peft_and_spola_start_from_the_same_loss(tmp_path, capsys):
    AutoModelForCausalLM.from_config(tiny_config("granitemoe", intermediate_size=16)).save_pretrained(tmp_path)
    main(["bench", "finetune", "--model", str(tmp_path), "--seq-len", "8", "--steps", "1", "--no-compile", "--json"])
    ours, _, *peers, _, _ = json.loads(capsys.readouterr().out)["records"]
    peer = next(peer for peer in peers if peer["dtype"] == "float32")
    assert ours["first_loss"] == pytest.approx(peer["first_loss"], rel=1e-5)
    assert ours["speedup"] == pytest.approx(ours["tokens_per_s"] / max(peer["tokens_per_s"] for peer in peers))


def test_the_limit_counts_the_products_that_torch_counts(tmp_path):
    config = tiny_config("granitemoe", num_hidden_layers=20, intermediate_size=16)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    model.save_pretrained(tmp_path)
    x = torch.randn(2, 8, 16, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=x).logits.sum().backward()
    batch = Batch(*torch.zeros(2, 2, 8, dtype=torch.int64), torch.full((2, 8), -1))  # All labelled, and no attention.
    assert (
        operations(Finetune(model=str(tmp_path), lora=0), batch)
        == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    )
