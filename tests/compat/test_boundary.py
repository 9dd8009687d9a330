"""Private names of other libraries stay in spola.compat, where each has a test."""

import ast
import re
from pathlib import Path

import spola

SOURCE = Path(spola.__file__).parent
PUBLIC_IN_PYTHON = {"_asdict", "_replace", "_exit", "_current_frames"}
OURS_AS_TEXT = {
    "_config",
    "_core",
    "_gather_output",
    "_packed",
    "_split_input",
    "_name_or_path",
    "_sysconfig",
    "_url",
    "_lora_A",
    "_ALLOC_FAILED",
    "_spola_distributed",
    "_spola_pipeline",
}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name)


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", "")


def borrowed(tree):
    in_f_strings = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in set(ast.walk(tree)) - in_f_strings:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant | ast.keyword):
            yield str(node.arg if isinstance(node, ast.keyword) else node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                yield from name.split(".")


def foreign_private_names(sources):
    trees = list(map(ast.parse, sources))
    ours = {name for tree in trees for name in defined(tree)} | PUBLIC_IN_PYTHON | OURS_AS_TEXT
    return {name for tree in trees for name in borrowed(tree) if is_private(name)} - ours


def test_the_search_finds_attributes_imports_keywords_and_strings():
    source = "from a._b import _c\nx._d\ngetattr(x, '_e')\nf(_g=1)\nself._h = self._h"
    assert foreign_private_names([source]) == {"_b", "_c", "_d", "_e", "_g"}


def test_no_other_package_uses_a_private_name_of_a_library():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name != "compat"]
    assert len(paths) > 100
    assert not foreign_private_names(path.read_text() for path in paths)


def test_every_name_in_compat_is_tested_here():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    for path in (SOURCE / "compat").glob("*.py"):
        top = ast.Module(
            [node for node in ast.parse(path.read_text()).body if not re.search("TypeVar|ParamSpec", ast.dump(node))],
            [],
        )
        names = {node.name for node in top.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        names |= {name for node in top.body if isinstance(node, ast.Assign | ast.AnnAssign) for name in defined(node)}
        names |= {alias.asname for node in ast.walk(top) if isinstance(node, ast.ImportFrom) for alias in node.names}
        missing = [name for name in names if name and name[0] != "_" and not re.search(rf"\b{name}\b", tests)]
        assert not missing, path.name
