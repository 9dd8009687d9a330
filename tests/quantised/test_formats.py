"""The Hub's formats, against their own libraries' dequantisation."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from spola.cli import main
from spola.compat.dtensor import local
from spola.kernels.quantised.tensor import Quantised, is_quantised
from spola.models.pretrained.files import read_config
from spola.models.pretrained.saved_weights import SavedTensors
from spola.models.quantised.formats import format_of
from spola.parallel.weights.pretrained import Pretrained
from tests.parallel.models import own_part, spread, tiny_config
from tests.quantised.saved import CONFIGS, dequantised, save_quantised


def source_of(folder, **options):
    return Pretrained(str(folder), read_config(str(folder), "It"), torch.bfloat16, **options)


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[-1]
    return None


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("keeps_packed", [True, False])
def test_every_weight_has_the_bits_that_its_own_library_gives(tmp_path, name, keeps_packed, capfd):
    source = source_of(save_quantised(tmp_path, name, exact=False), keeps_packed=keeps_packed)
    model = spread(source)
    assert ("they are widened" in capfd.readouterr().err) != keeps_packed
    found = {key: weight * 1 for key, weight in model.state_dict().items()}
    torch.testing.assert_close(found, dict(dequantised(tmp_path, name).state_dict()), rtol=0, atol=0, check_dtype=False)

    ours, foreseen = (
        {key: p for key, p in one.named_parameters() if is_quantised(p)} for one in (model, source.packed_outline())
    )
    assert any("experts" in key for key in ours) == keeps_packed
    assert {key: p.packed_bytes for key, p in ours.items()} == {key: p.packed_bytes for key, p in foreseen.items()}
    assert {mapped_file(tensor) for p in ours.values() for tensor in p.matrices.tensors()} <= {
        str(tmp_path / "model.safetensors")
    }


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = save_quantised(tmp_path_factory.mktemp("quantised"), "mxfp4")
    return folder, dequantised(folder, "mxfp4").state_dict()


@pytest.mark.ranks(2, 4)  # The fourth gets none of the five experts.
def test_each_rank_has_its_own_experts(gpt_oss):
    folder, expected = gpt_oss
    for name, weight in spread(source_of(folder, keeps_packed=True)).named_parameters():
        assert isinstance(local(weight), Quantised) == name.endswith("_proj")
        ours, theirs = own_part(weight, expected[name])
        assert torch.equal(ours, theirs)


def saved(folder, fields, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": fields}))
    save_file(tensors, folder / "model.safetensors")
    return SavedTensors([str(folder / "model.safetensors")])


def test_fp8_has_blocks_that_do_not_divide_and_one_scale_for_all(tmp_path):
    codes, scales = torch.randn(576, 256).to(torch.float8_e4m3fn), torch.rand(5, 2)  # As DeepSeek-V3's kv_a_proj.
    tensors = {
        "a.weight": codes,
        "a.weight_scale_inv": scales,
        "b.weight": codes.clone(),
        "b.weight_scale_inv": torch.tensor(3.0),
    }
    files = saved(
        tmp_path, CONFIGS["fp8"] | {"weight_block_size": [128, 128]}, tensors | {"b.activation_scale": torch.ones(())}
    )
    assert files.outlines.keys() == {"a.weight", "b.weight"}
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:576]
    assert torch.equal(files.read("a.weight").float(), codes.float() * each)
    assert torch.equal(files.read("b.weight").float(), codes.float() * 3)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({}, "have the codes of a.weight, but not a.weight_scale_inv"),
        ({"a.weight_scale_inv": torch.ones(3, 2)}, r"are not fp8: \[3, 2\] scales do not fit \[64, 64\] weights"),
    ],
)
def test_scales_that_are_missing_or_do_not_fit_are_named(tmp_path, scales, message):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, CONFIGS["fp8"], {"a.weight": torch.zeros(64, 64, dtype=torch.float8_e4m3fn)} | scales)


def test_a_weight_of_another_shape_or_a_missing_expert_is_refused(tmp_path):
    tensors = load_file(save_quantised(tmp_path, "int4") / "model.safetensors")
    save_file(
        {key: one.clone() for key, one in tensors.items() if ".experts.7." not in key}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"do not fit its config.json: .* has the shape \[7, .* and not \[8, "):
        spread(source_of(tmp_path, keeps_packed=True))


def with_weights(**changes):
    group = CONFIGS["int4"]["config_groups"]["group_0"]
    return CONFIGS["int4"] | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (CONFIGS["fp8"] | {"fmt": "e5m2"}, "fp8 as e5m2"),
        (CONFIGS["fp8"] | {"weight_block_size": 32}, "fp8 in blocks of 32"),
        (CONFIGS["int4"] | {"format": "nvfp4-pack-quantized"}, "compressed-tensors, format nvfp4-pack-quantized"),
        (with_weights(symmetric=False), "compressed-tensors, symmetric False"),
        (with_weights(num_bits=8), "compressed-tensors, num_bits 8"),
        (with_weights(actorder="group"), "compressed-tensors, actorder group"),
    ],
)
def test_another_format_is_refused_by_its_config_alone(tmp_path, fields, named):
    tiny_config(quantization_config=fields).save_pretrained(tmp_path)
    for words in (
        ["train", "--lora", "2", "--dry-run"],
        ["train", "--ranks", "1", "--out", str(tmp_path / "out")],
        ["generate", "--prompt", "a"],
    ):
        with pytest.raises(SystemExit, match=f"is quantised with {named}, but Spola reads MXFP4"):
            main([*words, "--model", str(tmp_path)])


def test_a_multimodal_config_may_name_the_format_for_its_text_alone():
    assert format_of({"text_config": {"quantization_config": CONFIGS["int4"]}}, "it").name == "int4"
