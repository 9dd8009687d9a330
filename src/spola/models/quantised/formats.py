"""The Hub's quantised formats: which ones a config may name, and which tensors of the files make a weight."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from spola.kernels.quantised.codes import BITS, RUN, Code, Part
from spola.kernels.quantised.tensor import Quantised

_FOR_ACTIVATIONS = re.compile(r".*[._](activation_scale|input_scale|qscale_act)")
_READ = "MXFP4, fp8 (e4m3), and compressed-tensors' symmetric int4 in pack-quantized form"


@dataclass(frozen=True)
class Packing:
    """The keys of one weight."""

    code: Code
    codes: str
    scales: str
    shape: str | None = None


@dataclass(frozen=True)
class Format:
    name: str
    fields: Mapping[str, Any]
    """The config's `quantization_config`."""

    def packings(self, outlines: Mapping[str, Tensor]) -> dict[str, Packing]:
        """By the keys that the weights have in plain files."""
        found = {}
        for key, outline in outlines.items():
            if self.name == "mxfp4" and (plain := key.removesuffix("_blocks")) != key:
                found[plain] = Packing("e2m1", key, f"{plain}_scales")
            elif self.name == "int4" and (plain := key.removesuffix("_packed")) != key:
                found[plain] = Packing("int4", key, f"{plain}_scale", f"{plain}_shape")
            elif self.name == "fp8" and outline.dtype in (torch.float8_e4m3fn, torch.int8):
                stem = key.removesuffix("weight")
                names = (f"{key}_scale_inv", f"{key}_scale", f"{stem}scale", f"{stem}qscale_weight")
                code: Code = "e2m1" if outline.dtype == torch.int8 else "e4m3"  # As DeepSeek-V4's experts are.
                found[key] = Packing(code, key, next(filter(outlines.__contains__, names), names[0]))
        for plain, packing in found.items():
            if missing := {packing.scales, packing.shape or packing.scales} - outlines.keys():
                raise ValueError(f"The files have the codes of {plain}, but not {min(missing)}. Fetch the model again.")
        return found

    def is_for_activations(self, key: str) -> bool:
        """Those stay in their type, and need no scale."""
        return bool(_FOR_ACTIVATIONS.fullmatch(key))

    def weight(self, packing: Packing, read: Callable[[str], Tensor]) -> Quantised:
        """It reads no code and copies none. Its type is the one that the format's own library widens to."""
        codes, scales = read(packing.codes), read(packing.scales)
        try:
            codes = codes.flatten(-2) if self.name == "mxfp4" else codes.view(torch.uint8)
            scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
            columns = int(read(packing.shape)[-1]) if packing.shape else codes.shape[-1] * 8 // BITS[packing.code]
            if scales.ndim < codes.ndim:  # One for the whole of each matrix.
                scales = scales.reshape(-1, 1, 1).expand(len(codes), 1, 1) if codes.ndim == 3 else scales.reshape(1, 1)
            rows, block = codes.shape[-2], self._block((codes.shape[-2], columns), scales.shape[-2:])
            pairs = zip(codes, scales, strict=True) if codes.ndim == 3 else [(codes, scales)]
            parts = [Part(packing.code, own, its, block, range(rows), range(columns)) for own, its in pairs]
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"{packing.codes} and {packing.scales} are not {self.name}: {error}") from error
        dtype = torch.float16 if scales.dtype == torch.float16 else torch.bfloat16
        weight: Any = Quantised.of(parts if codes.ndim == 3 else parts[0], dtype)
        return weight.mT if self.name == "mxfp4" else weight  # type: ignore[no-any-return]

    def _block(self, shape: tuple[int, int], grid: tuple[int, ...]) -> tuple[int, int]:
        """The config's block may not divide the matrix. One file may also mix several, which then must."""
        (rows, columns), stated = shape, self.fields.get("weight_block_size") or shape
        if tuple(-(-size // each) for size, each in zip(shape, stated, strict=True)) == grid:
            high, wide = stated
        elif rows % grid[0] or columns % grid[1]:
            raise ValueError(f"{list(grid)} scales do not fit {list(shape)} weights.")
        else:
            high, wide = rows // grid[0], columns // grid[1]
        return high, wide if grid[1] > 1 else -(-columns // RUN) * RUN

    def outline(self, name: str, rows: int, columns: int, *, is_expert: bool) -> Part | None:
        """One matrix of the module `name` on the meta device, by the config alone. None if it is saved plain."""
        name = f"{name}.0.up_proj" if is_expert else name
        code: Code
        block: tuple[int, ...]
        if self.name == "int4":
            groups = [
                one for one in self.fields["config_groups"].values() if _names(one.get("targets") or ["Linear"], name)
            ]
            if not groups or _names(self.fields.get("ignore") or (), name):
                return None
            code, block, scale = "int4", (1, groups[0]["weights"].get("group_size") or columns), torch.bfloat16
        elif self.name == "mxfp4":
            code, block, scale = "e2m1", (1, RUN), torch.uint8
        else:
            code, block, scale = "e4m3", tuple(self.fields.get("weight_block_size") or (rows, columns)), torch.float32
        kept = self.fields.get("modules_to_not_convert") or ["lm_head"] * (self.name == "fp8")
        if (self.name == "mxfp4" and not is_expert) or any(fnmatchcase(f".{name}.", f"*.{one}.*") for one in kept):
            return None
        codes = torch.empty(rows, -(-columns * BITS[code] // 8), dtype=torch.uint8, device="meta")
        scales = torch.empty(-(-rows // block[0]), -(-columns // block[1]), dtype=scale, device="meta")
        return Part(code, codes, scales, (block[0], block[1]), range(rows), range(columns))


def _names(patterns: Any, name: str) -> bool:
    """As compressed-tensors matches a linear layer."""
    return any(re.match(one[3:], name) if one.startswith("re:") else one in (name, "Linear") for one in patterns)


def format_of(config: Mapping[str, Any], model: str) -> Format | None:
    """By the fields of a config.json. None for plain weights, and a ValueError for a format that is not read."""
    fields = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not fields:
        return None
    try:
        name, obstacle = _identify(fields)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"The quantization_config of {model} is incomplete ({error!r}).") from error
    if obstacle:
        raise ValueError(
            f"{model} is quantised with {obstacle}, but Spola reads {_READ}. Use the model's 16-bit release, which "
            "Spola can quantise itself."
        )
    return Format(name, fields)


def unlabelled(config: Any) -> Any:
    """Takes the format out of a config, in place. To transformers and PEFT, the model that Spola loads is plain."""
    for level in (config, config.get_text_config()):
        vars(level).pop("quantization_config", None)
    return config


def _identify(fields: Mapping[str, Any]) -> tuple[str, str | None]:
    """The format's name, and what about it cannot be read."""
    method = fields.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in fields else "an unnamed method")
    if method == "fp8":
        match block := fields.get("weight_block_size") or [1, 1]:
            case [int(high), int(wide)] if high > 0 and wide > 0:
                pass
            case _:
                return method, f"fp8 in blocks of {block!r}"
        return method, None if fields.get("fmt") in (None, "e4m3") else f"fp8 as {fields['fmt']}"
    if method != "compressed-tensors":
        return method, None if method == "mxfp4" else method
    found: list[tuple[str, Any, tuple[Any, ...]]] = [
        ("quantization_status", fields.get("quantization_status"), (None, "compressed"))
    ]
    found.append(("sparsity", (fields.get("sparsity_config") or {}).get("format"), (None, "dense")))
    found += [(name, bool(fields.get(name)), (False,)) for name in ("transform_config", "kv_cache_scheme")]
    for group in fields["config_groups"].values():
        weights = {"type": "int", "symmetric": True, "strategy": "group"} | group["weights"]
        found.append(("format", group.get("format") or fields.get("format"), ("pack-quantized",)))
        found += [(name, weights.get(name), allowed) for name, allowed in _OF_WEIGHTS.items()]
    return "int4", next((f"{method}, {name} {value}" for name, value, allowed in found if value not in allowed), None)


_OF_WEIGHTS: dict[str, tuple[Any, ...]] = {
    "type": ("int",),
    "num_bits": (4,),
    "symmetric": (True,),
    "strategy": ("group", "channel"),
    "actorder": (None, False, "weight", "static"),
}
