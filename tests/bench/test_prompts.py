import pytest
from transformers import AutoModelForCausalLM

from spola.bench import options, prompts
from spola.data import byte_tokenizer
from tests.parallel.models import tiny_config


@pytest.mark.long
def test_the_contenders_in_float32_write_the_same_texts(tmp_path):
    AutoModelForCausalLM.from_config(tiny_config("mixtral", intermediate_size=16)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    [(_, records)] = prompts.run(options.Prompts(str(tmp_path), batch=3, prompt_tokens=5, new_tokens=3, rounds=1))
    assert [(record["prompts"], record["same_texts"]) for record in records[:4]] == [(1, 1), (3, 3), (3, 3), (3, 3)]
