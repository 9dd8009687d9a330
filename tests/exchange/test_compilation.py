"""The kernels as a GPU would get them. `make test-kernels` compiles many more types and shapes."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import spola.kernels

pytestmark = [pytest.mark.long, pytest.mark.parametrize("architecture", [80, 90], ids="triton-sm_{}".format)]
EVERY_CASE = bool(os.environ.get("SPOLA_TEST_ALL_KERNELS"))


@pytest.fixture(scope="module")
def compiled():
    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.exchange.compile_kernels", str(architecture), *["--all"] * EVERY_CASE]
        return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))

    with ThreadPoolExecutor() as threads:
        return dict(zip((80, 90), threads.map(compile_for, (80, 90)), strict=True))


def instructions(kernel):
    return set(re.findall(r"^\s*(?:@!?%p\d+ )?([a-z][\w.:]+)", kernel["ptx"], re.MULTILINE))


def test_every_kernel_compiles_with_no_atomics_and_fits_any_cards_shared_memory(compiled, architecture):
    sources = "".join(path.read_text() for path in Path(spola.kernels.__path__[0]).rglob("*.py"))
    assert {kernel["name"] for kernel in compiled[architecture]} == set(re.findall(r"\blaunch\((_\w+)", sources))
    for kernel in compiled[architecture]:
        assert f".target sm_{architecture}" in kernel["ptx"]
        assert kernel["shared"] <= 99 << 10
        assert not [name for name in instructions(kernel) if name.startswith(("atom.", "red."))]


def test_each_product_sum_and_quotient_is_rounded_on_its_own(compiled, architecture):
    """An instruction that names its rounding is one that the assembler may not fuse either."""
    exact = [kernel for kernel in compiled[architecture] if not kernel["name"].endswith("products")]
    used = {name for kernel in exact for name in instructions(kernel)}
    arithmetic = {name for name in used if re.match(r"(add|sub|mul|div|fma|mad|rcp)\b.*\.b?f\d\d", name)}
    assert {"mul.rn.f32", "add.rn.f32", "div.rn.f32"} <= arithmetic
    assert all(re.fullmatch(r"(add|mul|div)\.rn\.f\d\d", name) for name in arithmetic), arithmetic


def test_rows_move_sixteen_bytes_a_thread_and_experts_use_the_tensor_cores(compiled, architecture):
    usual = {kernel["name"]: " ".join(instructions(kernel)) for kernel in reversed(compiled[architecture])}
    for name in ("_gather", "_spread", "_sum", "_weigh_back", "_quantise"):
        assert "ld.global.v4.b32" in usual[name]
        assert "st.global.v" in usual[name] if name == "_quantise" else "st.global.v4.b32" in usual[name]
    for name in ("_products", "_outer_products"):
        assert {80: "mma.sync", 90: "wgmma.mma_async"}[architecture] in usual[name]
