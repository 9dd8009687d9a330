"""Storage URLs, on a real S3 server on loopback."""

import uuid

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load

from spola.checkpoint import (
    CheckpointError,
    Checkpoints,
    export_model,
    load_checkpoint,
    save_checkpoint,
)
from spola.checkpoint.checkpoints import find_checkpoint
from spola.data import byte_tokenizer, load_corpus
from spola.storage import Folder
from tests.checkpoint.models import on_first_rank, trained
from tests.checkpoint.test_run import resume, run
from tests.s3 import s3


@pytest.fixture
def url():
    return f"s3://bucket/{uuid.uuid4()}"


@pytest.mark.ranks(2)
def test_a_run_is_saved_pruned_and_resumed_past_damage(endpoint, url):
    with s3(endpoint) as fs:
        run(url, 3, "experts", keep=2)
        assert Folder(url).names() == ["step-00000002", "step-00000003"]
        fs.invalidate_cache()
        [file] = fs.glob(f"{url}/step-00000003/rank-00001-*")
        on_first_rank(fs.rm, file)
        found, said = resume(url, "columns")
        assert found == 2
        assert dist.get_rank() == 1 or f"s3://{file} is missing. Going on from step 2." in said
        assert Checkpoints(url).steps() == [2]
        assert len(Folder(f"{url}/set-aside/step-00000003").names()) == 2


@pytest.mark.long
def test_a_file_of_several_parts_is_saved_loaded_and_exported(endpoint, url):
    saved, loaded = torch.nn.Embedding(14_000, 1000), torch.nn.Embedding(14_000, 1000)
    with s3(endpoint):
        save_checkpoint(f"{url}/checkpoint", saved)
        load_checkpoint(find_checkpoint(f"{url}/checkpoint"), loaded)
        assert torch.equal(saved.weight, loaded.weight)
        model, _ = trained(1)
        save_checkpoint(f"{url}/checkpoint", model)
        export_model(f"{url}/checkpoint", f"{url}/model")
        assert torch.equal(load(Folder(f"{url}/model").read("model.safetensors"))["experts"], model.experts)


def test_a_failed_write_leaves_the_old_file_and_a_missing_bucket_is_named(endpoint, url):
    def fail_half_way():
        with Folder(url).create("file") as file:
            file.write(b"new")
            raise OSError("no more")

    with s3(endpoint):
        Folder(url).write("file", b"old")
        with pytest.raises(CheckpointError, match="no more"):
            fail_half_way()
        assert Folder(url).read("file") == b"old"
        with pytest.raises(CheckpointError, match="Cannot write s3://absent/run/"):
            save_checkpoint("s3://absent/run", *trained(0))


def test_a_corpus_is_read_again_when_its_objects_change(endpoint, url, tmp_path):
    with s3(endpoint) as fs:
        for text in ("one", "two"):
            fs.pipe_file(f"{url}/a.jsonl", b'{"text": "%s"}\n' % text.encode())
            for source in (url, f"{url}/*.jsonl", f"{url}/a.jsonl"):
                assert load_corpus(source, byte_tokenizer(), 3, cache=tmp_path)[0].tolist() == list(text.encode())
