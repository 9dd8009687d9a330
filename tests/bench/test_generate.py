from transformers import AutoModelForCausalLM

from spola.bench import generate, options
from spola.bench.options import Generate
from spola.generate.source import find_source
from tests.parallel.models import tiny_config


def test_all_contenders_write_the_same_tokens(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_config(tiny_config("mixtral"))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(generate, "_READ_BYTES", 1 << 20)
    [(_, records)] = generate.run(options.Generate(str(tmp_path), 5, 3, "float32", rounds=1, device="cpu"))
    assert [(record["contender"], record["ranks"], record["tokens_in_common"]) for record in records] == [
        ("spola", 2, 4),
        ("spola", 1, 4),
        ("transformers", 2, 4),
        ("transformers", 1, 4),
        ("memory bandwidth", 2, None),
    ]
    unread = 256 * 16 + 2 * 2 * 3 * 16 * 12  # The embedding, and two of the four experts in each of two layers.
    assert generate._step_bytes(find_source(str(tmp_path)), Generate(dtype="float32")) == 4 * (
        model.num_parameters() - unread
    )
