"""The guides run as they are written, with a tiny model in Granite's place."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from spola.data import byte_tokenizer
from tests.data.chats import TEMPLATE
from tests.parallel.models import tiny_config
from tools.examples import ROOT

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

# torchrun's own store would listen on every interface. This one stays on loopback, with the same variables.
TORCHRUN = """
import os, socket, subprocess, sys
import torch.distributed as dist
size, listener = int(sys.argv[2]), socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
shared = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
shared.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
own = [dict(shared, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(size)]
ranks = [subprocess.Popen([sys.executable, *sys.argv[3:]], env=variables) for variables in own]
sys.exit(any([rank.wait() for rank in ranks]))
"""


def follow(guide, folder, **more):
    """Gives what its blocks print."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config("granitemoe", eos_token_id=0)).save_pretrained(folder / "tiny")
    (tokenizer := byte_tokenizer()).chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "tiny")
    (folder / "bin").mkdir()
    (folder / "bin/torchrun").write_text(f"#!{sys.executable}{TORCHRUN}")
    (folder / "bin/torchrun").chmod(0o755)
    path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""} | more
    text, printed = (ROOT / "docs/guides" / guide).read_text(), ""
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", re.sub(r"ibm-granite/[\w.-]+", "tiny", text)):
        if named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
            continue
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-euc", code]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, f"{code}\n{done.stderr}"
        printed += done.stdout
    return printed


def test_fine_tuning_on_chats(tmp_path):
    printed = follow("chats.md", tmp_path)
    assert re.search("⟦Order 1.. is on the loom", printed)
    assert re.search(r"Step \d+ is kept", printed)
    assert ["text" in json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()] == [True] * 2
    assert not any(
        AutoModelForCausalLM.from_pretrained(tmp_path / "orders-model", output_loading_info=True)[1].values()
    )


def test_under_trl(tmp_path):
    follow("trl.md", tmp_path)
    assert json.loads((tmp_path / "spread/checkpoint-6/trainer_state.json").read_text())["epoch"] == 1


def test_a_layer_of_ones_own(tmp_path):
    losses = dict(enumerate(map(float, re.findall(r"Step \d+: loss ([\d.]+)", follow("own-layer.md", tmp_path)))))
    assert losses[0] > losses[1] == pytest.approx(losses[2], abs=2e-4)
