"""A path is never a pattern, and a file is whole or absent."""

import os
import uuid
from multiprocessing import get_context

from spola import fleet
from spola.checkpoint import Checkpoints
from spola.storage import Folder
from spola.storage.entry import locate
from tests.checkpoint.test_run import resume, run
from tests.s3 import s3

PATTERNS = ["run[1]", "run?", "run*", "r**", "run[!2]", "run1#a", "run1?a=b", "run%31", "a::run1"]


def tree(folder):
    return {name: folder.read(name) if "." in name else tree(folder / name) for name in folder.names()}


def assert_names_are_literal(root):
    top = Folder(root)
    top.write("run1/a/x.txt", b"neighbour")
    for name in PATTERNS:
        folder = Folder(f"{root}/{name}")
        assert (folder.names(), top.has(name)) == ([], False), name
        folder.write("a/[x].txt", name.encode())
        folder.write("a/x.txt", b"plain")
        locate(folder.address("a")).copy(locate(folder.address("b*")))
        folder.move("b*", "c?")
        folder.remove("a/[x].txt")
        assert tree(folder) == {"a": {"x.txt": b"plain"}, "c?": {"[x].txt": name.encode(), "x.txt": b"plain"}}
        top.remove(name)
        assert tree(top) == {"run1": {"a": {"x.txt": b"neighbour"}}}, name


def test_no_call_reads_a_name_as_a_pattern(root):
    assert_names_are_literal(root)


def test_nor_on_a_file_system_that_has_only_fsspecs_own_methods():
    assert_names_are_literal(f"memory://{uuid.uuid4()}")


def test_a_run_with_brackets_prunes_itself_and_spares_its_neighbour(root):
    run(f"{root}/run1", 2, keep=2)
    run(f"{root}/run[1]", 4, keep=1)
    assert (Checkpoints(f"{root}/run1").steps(), Folder(f"{root}/run[1]").names()) == ([1, 2], ["step-00000004"])
    assert (resume(f"{root}/run1"), resume(f"{root}/run[1]")) == ((2, ""), (4, ""))


def test_fleets_file_system_takes_names_literally(root, tmp_path_factory):
    fs, near = fleet.FileSystem(), tmp_path_factory.mktemp("near")
    Folder(root).write("run1/x.txt", b"neighbour")
    Folder(near).write("in[1]/[x].txt", b"ours")
    fs.upload(near / "in[1]", f"{root}/run[1]")
    fs.mv(f"{root}/run[1]", f"{root}/run*")
    fs.download(f"{root}/run*", near / "out?")
    assert fs.cat(f"{root}/run*/[x].txt") == "ours"
    fs.delete(f"{root}/run*")
    assert tree(Folder(near / "out?")) == {"[x].txt": b"ours"}
    assert tree(Folder(root)) == {"run1": {"x.txt": b"neighbour"}}


def test_writers_of_one_name_do_not_mix(root):
    folder = Folder(root)
    with folder.create("x.txt") as first:
        first.write(b"first ")
        with folder.create("x.txt") as second:
            second.write(b"second")
        assert folder.read("x.txt") == b"second"
        first.write(b"again")
    assert tree(folder) == {"x.txt": b"first again"}


def die_writing(folder, size):
    def write():
        with folder.create("x.txt") as file:
            file.write(bytes(size))
            file.flush()
            os._exit(0)

    process = get_context("fork").Process(target=write)
    process.start()
    process.join()


def test_the_next_writer_clears_away_a_killed_ones_file(tmp_path):
    die_writing(folder := Folder(tmp_path), 10)
    assert [name.endswith(".partial") for name in folder.names()] == [True]
    folder.write("x.txt", b"whole")
    assert tree(folder) == {"x.txt": b"whole"}


def test_a_killed_upload_is_aborted(endpoint):
    with s3(endpoint) as fs:
        die_writing(folder := Folder(f"s3://bucket/{(key := str(uuid.uuid4()))}"), 51 << 20)
        assert len(fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=key)["Uploads"]) == 1
        folder.remove_partials()
        assert not fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=key).get("Uploads")
