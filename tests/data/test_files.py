"""Files and folders as users really have them are read rightly, or refused."""

import gzip
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from spola.data import byte_tokenizer, load_corpus, load_samples
from spola.data.corpus import loading
from tests.data.chats import chat, chat_tokenizer, marked, write_records
from tests.data.test_corpus import TEXTS, as_bytes, jsonl, tokens, word_tokenizer, write


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name.replace("_", "."), content)
    return file.getvalue()


def tarred(**members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name.replace("_", "."))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def flipped(data, at):
    data = bytearray(data)
    data[at] ^= 1
    return bytes(data)


TWO = tarred(a_txt=b"a\n", b_txt=b"b\n")
READ = {
    "nested.zip": (zipped(in_tar=TWO, more_zip=zipped(c_txt="c")), ["a\n", "b\n", "c\n"]),
    "nested.tar": (tarred(in_zip=zipped(c_txt="c"), in_tgz=gzip.compress(TWO)), ["c\n", "a\n", "b\n"]),
    "excel.csv": ("sep=;\r\nid;text\r\n1;a,b\r\n", ["a,b"]),
    "comma in the header.csv": ('"id, of ours";text\n1;a, b\n', ["a, b"]),
    "break in the header.csv": ('"the\nid",text\n1,a\n', ["a"]),
    "trailing delimiters.csv": ("id,text\n1,a,\n2,b,\n", ["a", "b"]),
    "inner quotes.tsv": ('id\ttext\n1\tsay "a" now\n2\t5" tall\n', ['say "a" now', '5" tall']),
    "unused last field.csv": ("text,instruction,output\nhello\n", ["hello"]),
    "unindented.json": ('{"text": "a", "more": [\n{"b": 1},\n{"b": 2}\n]}', ["a"]),
    "one object.json": (json.dumps({"text": "a", "more": {"b": [1]}}, indent=2), ["a"]),
    "two objects.jsonl": ("".join(json.dumps({"text": text}, indent=1) + "\n" for text in "ab"), ["a", "b"]),
}
REFUSED = {
    "cut between members.tar": (TWO[:1024], "cut short or damaged"),
    "cut in a header.tar": (TWO[:1100], "cut short or damaged"),
    "damaged header.tar": (flipped(TWO, 1030), "cut short or damaged"),
    "damaged end.tar.gz": (flipped(gzip.compress(TWO), -6), "CRC"),
    "damaged.txt.gz": (flipped(gzip.compress(b"abc\n" * 9), -6), "CRC"),
    "empty.txt.gz": (b"", "cut short or damaged"),
    "opening quote.tsv": ('id\ttext\n1\t"a\n2\tb"\n3\tc\n', "line 2: a field starts with a quote"),
    "across a blank line.tsv": ('id\ttext\n1\t"a\n\n2\tb"\n', "line 2: a field starts with a quote"),
    "quoted start.tsv": ('id\ttext\n1\t"Go," he said\n', "line 2: .*double the quotes"),
    "empty last field.csv": ("id,text\n1,a\n2,b,\n3,c\n", "line 3: the row has 3 fields"),
    "shifted.csv": ("text,note\na,\nb, c,\nd,\n", "line 3: the row has 3 fields"),
    "ambiguous header.csv": ("a,text,b;text\n1,2,3;4\n", "can be split at ',' or at ';'"),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read(tmp_path, name):
    content, texts = READ[name]
    assert tokens(write(tmp_path / name, content)) == as_bytes(texts)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        tokens(write(tmp_path / name, content))


def test_a_chosen_cell_that_holds_a_list_is_that_list(tmp_path):
    cell = json.dumps(chat("a", "b")).replace('"', '""')
    path = write(tmp_path / "a.csv", f'turns,ids,body\n,,[1]\n"{cell}","[7, 8]",b\n')
    assert tokens(path, column="body") == as_bytes(["[1]", "b"])
    assert tokens(path, column="ids") == [7, 8]
    assert marked(load_samples(path, chat_tokenizer(), 32, column="turns"), chat_tokenizer()) == ["<u>a\0\n<a>«b\0»"]


def test_links_are_followed_once_and_hidden_folders_and_clutter_are_left_out(tmp_path, monkeypatch):
    data = tmp_path / "data [1]"
    for name in ("a.txt", ".ipynb_checkpoints/a.txt", "../elsewhere/b.txt"):
        write(data / name, name[-5])
    write(data / "Thumbs.db", b"\0\xff")
    (data / "linked").symlink_to(tmp_path / "elsewhere")
    (data / "loop").symlink_to(data)
    monkeypatch.chdir(data)
    for source in (data, ".", "**/*.txt", f"{data}/**/*"):
        assert tokens(source) == as_bytes(["a\n", "b\n"]), source
    assert tokens(".ipynb_checkpoints/*") == as_bytes(["a\n"])


def test_a_folder_is_not_taken_for_a_run_by_its_names(tmp_path):
    for name in ("a/tensorboard/1.txt", "b/checkpoints/2.txt", "b/lock/3.txt", "c/lock", "run/model/9.txt"):
        write(tmp_path / name, name[-5])
    write(tmp_path / "run/lock", "process 7 on host")
    assert tokens(tmp_path) == as_bytes(["1\n", "2\n", "3\n", "/\n"])


def test_quotes_in_a_tsv_that_spreadsheets_would_write_are_read_with_a_warning(tmp_path):
    for content in ('id\ttext\n1\t"a, b"\n', 'text\n"a\nb"\n'):
        [warning] = load_corpus(write(tmp_path / "a.tsv", content), byte_tokenizer(), 1).notes.warnings
        assert "line 2: the quotes around a field are taken to enclose it" in warning


def test_start_and_end_tokens_are_not_doubled(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["<s> one </s>", "one</s>\n", "<s>one"]))
    assert tokens(path, word_tokenizer()) == [1, 3, 2] * 3
    path = write_records(tmp_path / "b.jsonl", [{"prompt": "<s> one", "completion": " the </s>"}])
    assert load_samples(path, word_tokenizer(), 5).batch([0]).tokens.tolist() == [[1, 3, 4, 2, 0]]


def test_a_tokenizer_without_an_end_token_is_said_aloud(tmp_path):
    (tokenizer := word_tokenizer()).eos_token = None
    assert "no end token" in load_corpus(write(tmp_path / "a.txt", "one"), tokenizer, 1).notes.warnings[0]


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: flipped(data, len(data) // 2)])
@pytest.mark.long
def test_any_damaged_file_of_the_cache_is_built_again(tmp_path, damage):
    documents = write(tmp_path / "a.jsonl", jsonl() * 150)
    examples = write_records(tmp_path / "b.jsonl", [{"messages": chat("a" * n, "b")} for n in range(1, 30)])

    def read():
        samples = load_samples(examples, tokenizer := chat_tokenizer(), 64, cache=tmp_path)
        return tokens(documents, cache=tmp_path), marked(samples, tokenizer)

    expected = read()
    files = [path for path in (tmp_path / "corpora").iterdir() if path.suffix not in (".lock", ".TAG")]
    assert {path.suffix for path in files} == {".tokens", ".index", ".members", ".ends", ".sums", ".json"}
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
        assert read() == expected, path
    assert expected[0] == as_bytes(TEXTS * 150)


def test_only_what_is_read_is_checked(tmp_path, capfd):
    path = write(tmp_path / "a.txt", "abcd" * 50_000)
    cached = tmp_path / load_corpus(path, byte_tokenizer(), 4, cache=tmp_path).path
    cached.write_bytes(flipped(cached.read_bytes(), 300_000))
    corpus = load_corpus(path, byte_tokenizer(), 4, cache=tmp_path)
    assert bytes(corpus[0].tolist()) == b"abcd"
    assert "damaged" not in capfd.readouterr().err
    assert bytes(corpus[37_500].tolist()) == b"abcd"
    assert f"{cached} is damaged" in capfd.readouterr().err


def test_two_hosts_that_share_no_lock_do_not_write_one_file(tmp_path, monkeypatch):
    path, tokenise, arrived = write(tmp_path / "a.jsonl", jsonl() * 50), loading.tokenise, count()

    def interrupted(*arguments):
        facts = tokenise(*arguments)
        if next(arrived) == 0:  # The other host comes and goes while this one has yet to finish.
            assert tokens(path, cache=tmp_path) == as_bytes(TEXTS * 50)
        return facts

    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setattr(loading, "tokenise", interrupted)
    assert tokens(path, cache=tmp_path) == as_bytes(TEXTS * 50)
    assert next(arrived) == 2


def test_a_url_that_redirects_to_a_signed_address_is_tokenised_once(tmp_path, monkeypatch):
    signatures, content, builds, tokenise = count(), jsonl().encode(), count(), loading.tokenise

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(302 if self.path == "/a.jsonl" else 200)
            self.send_header("Location", f"/blob?signature={next(signatures)}")
            self.send_header("Content-Length", "0" if self.path == "/a.jsonl" else str(len(content)))
            self.send_header("ETag", f'"{len(content)}"')
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"" if self.path == "/a.jsonl" else content)

    monkeypatch.setattr(loading, "tokenise", lambda *arguments: (next(builds), tokenise(*arguments))[1])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for texts in (TEXTS, TEXTS, TEXTS[:1]):
            content = jsonl(texts).encode()
            assert tokens(f"http://127.0.0.1:{server.server_port}/a.jsonl", cache=tmp_path) == as_bytes(texts)
        server.shutdown()
    assert next(builds) == 2
