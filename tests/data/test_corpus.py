import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import shutil
import tarfile
import tracemalloc
import zipfile
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from spola.data import DistributedBatchSampler, byte_tokenizer, load_corpus, standard_library
from spola.data.corpus import loading

TEXTS = ['Plain, with "quotes"; and\ntwo lines\n', "Привет 你好 🙂 Ā a\u2028b\x85c\n", "NA\n", "007\n"]


@pytest.fixture(autouse=True)
def _cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SPOLA_CACHE", str(tmp_path_factory.mktemp("cache")))


def tokens(sources, tokenizer=None, **options):
    corpus = load_corpus(sources, tokenizer or byte_tokenizer(), 1, **options)
    return corpus[range(len(corpus))].flatten().tolist()


def as_bytes(texts):
    return list("".join(f"{text}\0" for text in texts).encode())


def jsonl(texts=TEXTS):
    return "".join(json.dumps({"id": i, "text": text}, ensure_ascii=i % 2 == 0) + "\n" for i, text in enumerate(texts))


def table(delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def parquet(texts=TEXTS):
    file = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), file, row_group_size=3)
    return file.getvalue()


def archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as members:
        members.writestr("b/2.jsonl", jsonl(TEXTS[1:]))
        members.writestr("a.txt", TEXTS[0])
        members.writestr("__MACOSX/a.txt", b"\xff")
    return file.getvalue()


def tar():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as members:
        for name, content in {
            "./b.txt": TEXTS[0].encode(),
            "./._b.txt": b"\xff",
            "a.parquet": parquet(TEXTS[1:]),
        }.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    return file.getvalue()


def windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FORMS = {
    "a.jsonl": jsonl(),
    "windows.JSONL": windows(jsonl()),
    "joined.jsonl": windows(jsonl(TEXTS[:2])) + windows(jsonl(TEXTS[2:])),
    "blanks.jsonl": "\n \n" + jsonl(["", *TEXTS, " "]).replace("}\n", "}\n\n").rstrip(),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "a.csv": table(),
    "windows.csv": windows("\n" + table(";", ("ID", " Text ")) + ";\n\n"),
    "a.tsv": table("\t"),
    "a.parquet": parquet(),
    "a.jsonl.gz": gzip.compress(windows(jsonl()), mtime=0),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.jsonl.xz": lzma.compress(jsonl().encode()),
    "a.zip": archive(),
    "a.tgz": tar(),
    "odd [1] name*.jsonl": jsonl(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens_and_fingerprint(tmp_path, name):
    path = write(tmp_path / name, FORMS[name])
    assert tokens(path) == as_bytes(TEXTS)
    clean = load_corpus(write(tmp_path / "elsewhere/clean.jsonl", jsonl()), byte_tokenizer(), 4)
    assert load_corpus(path, byte_tokenizer(), 8).fingerprint == clean.fingerprint


@pytest.mark.parametrize("content", ["a\n  é\n", windows("a\n  é\n"), "\n\na\n \t\n\n  é\n\n", "a\r  é"])
def test_marks_line_ends_and_blank_lines_do_not_change_plain_text(tmp_path, content):
    assert tokens(write(tmp_path / "a.txt", content)) == as_bytes(["a\n  é\n"])


def test_folders_and_globs_are_read_in_the_order_of_their_names(tmp_path):
    for name in ["sub/c.txt", "b.txt", "a.md", ".hidden.txt", ".git/config", "README.md"]:
        write(tmp_path / "data" / name, name)
    write(tmp_path / "data/empty.txt", "")
    (tmp_path / "data/link.txt").symlink_to(write(tmp_path / "linked", "linked"))
    assert tokens(tmp_path / "data") == as_bytes(["a.md\n", "b.txt\n", "linked\n", "sub/c.txt\n"])
    assert tokens([tmp_path / "data/**/c.*", tmp_path / "data/*.txt"]) == as_bytes(
        ["sub/c.txt\n", "b.txt\n", "linked\n"]
    )


BAD = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', r"a.jsonl, line 3: this is not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"a.jsonl, line 2: there is no column 'text', only \['body'\]"),
    ("a.jsonl", '{"text": null}\n', r"a.jsonl, line 1: 'text' holds None"),
    ("a.jsonl", '"a"\n', r"a.jsonl, line 1: 'a' is not an object"),
    ("a.jsonl", '{"text": "\\ud83d"}\n', r"a.jsonl, line 1: .* surrogate"),
    ("a.json", '[\n\n{"text": "a"},\n{"text"}]', r"a.json, line 4: this is not valid JSON"),
    ("a.txt", "fine\n\ncafé\n".encode("cp1252"), r"a.txt, line 3: this is not UTF-8"),
    ("a.txt", "abc\n".encode("utf-16-le"), r"a.txt, line 1: this is not UTF-8 text \(it holds a NUL"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', r"a.csv, line 4: the row has 3 fields, but the header has 2"),
    ("a.csv", 'text,id\n"a",1\n"b,2\nc,3\n', r"a.csv, line 3: unexpected end of data"),
    ("a.csv", "id,body\n1,a\n", r"a.csv, line 1: the header 'id,body' has no column 'text'"),
    ("a.parquet", parquet(["a", None]), r"a.parquet, row 2: 'text' holds None"),
    ("a.parquet", b"not parquet at all", r"a.parquet cannot be read"),
    ("a.txt.gz", gzip.compress(b"abc\n" * 100)[:-12], r"a.txt.gz cannot be read"),
    ("a.txt", "\n \n", r"The corpus is empty: there is no text in .*a.txt"),
    ("a.txt", "abc", r"a.txt holds only 5 tokens, but one sample takes 8"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_data_is_named(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load_corpus(write(tmp_path / name, content), byte_tokenizer(), 8, cache=tmp_path)
    assert not list(tmp_path.glob("corpora/*.partial"))


@pytest.mark.parametrize(
    ("name", "message"), [("no.txt", "does not exist"), ("*.txt", "holds no files"), (".", "holds no files")]
)
def test_missing_data_is_named(tmp_path, name, message):
    with pytest.raises(ValueError, match=f"{tmp_path}.* {message}"):
        tokens(tmp_path / name)


def test_samples_are_consecutive_and_serve_a_loader(tmp_path):
    corpus = load_corpus(write(tmp_path / "a.txt", "abcdefghi" * 999), byte_tokenizer(), 4)
    assert (len(corpus), corpus.num_tokens, corpus.largest_id) == (2248, 8993, ord("i"))
    assert corpus[1].tolist() == list(b"efgh")
    assert corpus[1].dtype == torch.int64
    assert len(pickle.dumps(corpus)) < 1000
    sampler = DistributedBatchSampler(3, 2, rank=1, world_size=2, shuffle=False, epochs=1)
    first, second = DataLoader(corpus, sampler=sampler, batch_size=None)
    assert first.tolist() == [list(b"efgh")]
    assert second.shape == (0, 4)


def word_tokenizer(lowercase=False):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import TokenizersBackend

    words = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "one": 3, "two": 70_000, "the": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if lowercase:
        words.normalizer = normalizers.Lowercase()
    return TokenizersBackend(tokenizer_object=words, bos_token="<s>", eos_token="</s>")


def test_a_long_document_is_marked_once_and_no_word_is_cut(tmp_path):
    paths = write(tmp_path / "a.txt", " two one" * 30_000), write(tmp_path / "b.txt", "one")
    assert tokens(paths, word_tokenizer()) == [1, *[70_000, 3] * 30_000, 2, 1, 3, 2]


def test_fingerprints_follow_the_text_and_the_tokenizer(tmp_path):
    path = tmp_path / "a.jsonl"
    texts = [["ab", "c"], ["ab", "d"], ["a", "bc"], ["c", "ab"]]
    assert len({load_corpus(write(path, jsonl(t)), byte_tokenizer(), 1).fingerprint for t in texts}) == len(texts)
    corpora = [load_corpus(path, t, 1) for t in (byte_tokenizer(), word_tokenizer(), word_tokenizer(lowercase=True))]
    assert len({corpus.tokenizer_fingerprint for corpus in corpora}) == 3
    assert len({corpus.fingerprint for corpus in corpora}) == 1


def test_transformers_loads_the_byte_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    text = "".join(map(chr, range(0x300))) + " , don't 你好 🙂"
    assert loaded.encode(text) == list(text.encode())
    assert loaded.decode(loaded.encode(text)) == text
    assert (len(loaded), loaded.eos_token_id) == (256, 0)
    path = write(tmp_path / "a.txt", "abc")
    assert load_corpus(path, loaded, 1) == load_corpus(path, byte_tokenizer(), 1)


@pytest.mark.ranks(2)
@pytest.mark.long
def test_ranks_that_ask_at_once_tokenise_once(tmp_path):
    if dist.get_rank() == 0:
        write(tmp_path / "a.jsonl", jsonl() * 2000)
    tokenizer, builds = byte_tokenizer(), torch.zeros(())
    with pytest.MonkeyPatch.context() as patch:
        build = loading.tokenise
        patch.setattr(loading, "tokenise", lambda *args: (builds.add_(1), build(*args))[1])
        dist.barrier()
        for _ in range(2):
            assert tokens(tmp_path / "a.jsonl", tokenizer, cache=tmp_path) == as_bytes(TEXTS * 2000)
    dist.all_reduce(builds)
    assert builds == 1


@pytest.mark.parametrize("pattern", ["*.tokens", "*.json"])
def test_a_cache_cut_short_is_built_again(tmp_path, pattern):
    path = write(tmp_path / "a.jsonl", jsonl())
    tokens(path, cache=tmp_path)
    [entry] = (tmp_path / "corpora").glob(pattern)
    entry.write_bytes(entry.read_bytes()[:10])
    assert tokens(path, cache=tmp_path) == as_bytes(TEXTS)


@pytest.mark.parametrize(
    ("name", "unit"),
    [("a.txt", "word " * 40 + "\n"), ("line.txt", "word "), ("a.jsonl", jsonl(["word " * 400]))],
    ids=["lines", "one line", "records"],
)
def test_memory_stays_flat_as_the_corpus_grows_tenfold(tmp_path, name, unit):
    tokenizer, peaks = byte_tokenizer(), []
    for size in (600_000, 6_000_000):
        path = write(tmp_path / name, unit * (size // len(unit)))
        tracemalloc.start()
        corpus = load_corpus(path, tokenizer, 128)
        corpus[[0, len(corpus) - 1]]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_a_hub_data_set_is_streamed_at_one_commit(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    write(tmp_path / "repository/validation.jsonl", jsonl())
    calls, load = [], datasets.load_dataset

    def load_stand_in(name, config, revision, **options):
        calls.append((name, config, revision))
        return load("json", data_files={"validation": str(tmp_path / "repository/*")}, cache_dir=tmp_path, **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", load_stand_in)
    for commit in ["abc", "abc", "def"]:
        monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, sha=commit, **__: SimpleNamespace(sha=sha))
        assert tokens("owner/name:small:validation") == as_bytes(TEXTS)
    assert calls == [("owner/name", "small", "abc"), ("owner/name", "small", "def")]

    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "dataset_info", offline)
    notes = load_corpus("owner/name:small:validation", byte_tokenizer(), 1).notes
    assert notes.pinned == ("owner/name@def:small:validation",)
    assert "taken from the cache" in notes.warnings[0]
    assert tokens(f"owner/name@{'a' * 40}:small:validation") == as_bytes(TEXTS)
    assert calls[2:] == [("owner/name", "small", "a" * 40)]
    with pytest.raises(ValueError, match="the Hub gave no such data set: no network"):
        tokens("owner/name@v2:small:validation")


def test_the_standard_library_is_a_corpus_wherever_it_lies(tmp_path):
    files = standard_library()
    assert json.__file__ in files
    assert not any("site-packages" in file for file in files)
    assert load_corpus(files, byte_tokenizer(), 128).num_tokens > 5_000_000
    copy = shutil.copy(json.__file__, tmp_path)
    assert load_corpus(copy, byte_tokenizer(), 128) == load_corpus(json.__file__, byte_tokenizer(), 128)
