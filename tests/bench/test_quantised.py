import json

import pytest
from transformers import AutoModelForCausalLM

from spola.bench.training import english_tokens
from spola.cli import main
from spola.data import byte_tokenizer
from tests.parallel.models import tiny_config


@pytest.mark.long
def test_the_losses_are_transformers_own_and_those_of_two_roundings(tmp_path, capsys):
    (model := AutoModelForCausalLM.from_config(tiny_config("granitemoe"))).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    main(["bench", "quantised", "--model", str(tmp_path), "--seq-len", "8", "--steps", "1", "--rounds", "1", "--json"])
    plain, int8, int4 = json.loads(capsys.readouterr().out)["records"]
    held_out = english_tokens(str(tmp_path), 20, 8)[4:]
    assert plain["loss"] == pytest.approx(model(held_out, labels=held_out).loss.item(), rel=0.01)
    assert len({plain["loss"], int8["loss"], int4["loss"]}) == 3
    assert int4["share_of_speed"] == pytest.approx(int4["tokens_per_s"] / plain["tokens_per_s"])
