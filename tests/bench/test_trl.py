import pytest

from spola.bench import options, trl
from tests.hf_trainer.trainers import save_model


@pytest.mark.long
def test_all_contenders_take_the_same_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "peer_types", lambda _: ["float32"])
    [(_, records)] = trl.run(options.Trl(str(save_model(tmp_path)), lora=2, global_batch=2, seq_len=8, steps=1))
    assert [record["experts"] for record in records[::2]] == ["spola", "grouped_mm"]
    assert [record["last_loss"] for record in records] == pytest.approx([records[0]["last_loss"]] * 4, rel=1e-3)
