import json

import pytest

from spola.cli import main
from tests.data.chats import chat_tokenizer


@pytest.mark.long
def test_every_contender_prepares_the_same_tokens(tmp_path, capsys):
    chat_tokenizer().save_pretrained(tmp_path)
    main(["bench", "chats", "--model", str(tmp_path), "--chats", "4", "--rounds", "1", "--json"])
    alone, peer, peers, ours, tenfold = (record["tokens"] for record in json.loads(capsys.readouterr().out)["records"])
    assert peer == peers == pytest.approx(ours, abs=4)  # Spola leaves out the line break after each last answer.
    assert ours <= alone < tenfold
