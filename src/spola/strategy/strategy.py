"""`fleet.DistributedStrategy`. Its protobuf description is built from fields.txt, so no generated code is needed."""

import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import Message

from spola.strategy.section import Section, suggest

_LARGEST_FILE = 1 << 20
_Field = descriptor_pb2.FieldDescriptorProto
_ENUMS = {
    "Mode": {"COLLECTIVE": 1, "PS": 2, "PIPELINE": 3, "HETER": 4},
    "TableType": {"PS_SPARSE_TABLE": 0, "PS_DENSE_TABLE": 1},
}


class DistributedStrategy:
    """How to train: switches, each with a `<name>_configs` dict beside it. All ranks must give the same.

    It has every field of PaddlePaddle's. Assigning a dict merges it, assigning a list replaces the old one, and a
    dict's keys can be set in place. A misspelt name or a value of the wrong type is an error at once; `fleet.init`
    says which of the fields that were set it cannot follow.

    Example:
        strategy = spola.fleet.DistributedStrategy()
        strategy.hybrid_configs = {"ep_degree": 2}
        strategy.gradient_merge = True
        strategy.gradient_merge_configs["k_steps"] = 4
        strategy.save_to_prototxt(f"strategy-{dist.get_rank()}.prototxt")
    """

    _message: Any
    # The fields that Spola follows. Reading a dict gives a live view of it.
    recompute: bool
    recompute_configs: Any
    amp: bool
    amp_configs: Any
    gradient_merge: bool
    gradient_merge_configs: Any
    sharding: bool
    sharding_configs: Any
    tensor_parallel: bool
    tensor_parallel_configs: Any
    hybrid_configs: Any
    a_sync: bool

    def __init__(self) -> None:
        vars(self)["_message"] = strategy_class()()

    def __getattr__(self, name: str) -> Any:
        return getattr(fields_of(self), name) if not name.startswith("_") else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(fields_of(self), name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *fields_of(self)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistributedStrategy) and self._message == other._message

    def __repr__(self) -> str:
        return f"DistributedStrategy({text_format.MessageToString(self._message, as_one_line=True)})"

    def __getstate__(self) -> dict[str, bytes]:
        return {"fields": self._message.SerializeToString()}

    def __setstate__(self, state: Mapping[str, bytes]) -> None:
        vars(self)["_message"] = strategy_class().FromString(state["fields"])

    def save_to_prototxt(self, path: str | os.PathLike[str]) -> None:
        """Writes the fields that were set, in protobuf's text format."""
        text = text_format.MessageToString(self._message)
        Path(path).write_text(re.sub(r"(?m)\.0$", "", text), encoding="utf-8")  # Paddle writes 2.0 as 2.

    def load_from_prototxt(self, path: str | os.PathLike[str]) -> None:
        """Merges a file in, as assigning its fields would. A faulty file changes nothing."""
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError(f"{path} is over 1 MiB, so it is no strategy. Give a file that save_to_prototxt wrote.")
        given = strategy_class()()
        try:
            text_format.Parse(content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n"), given)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
        except text_format.ParseError as error:
            raise ValueError(f"{path} is not a valid strategy: {_explained(str(error), given)}") from None
        fields_of(self).update(Section(given, "").given())


def fields_of(strategy: DistributedStrategy) -> Section:
    return Section(strategy._message, "")


def _explained(complaint: str, message: Any) -> str:
    """protobuf's complaint begins with the line and column."""
    if not (found := re.search(r'Message type "(\w+)" has no field named "(\w+)"', complaint)):
        return complaint
    fields = message.DESCRIPTOR.file.message_types_by_name[found[1]].fields_by_name
    return f"line {complaint.partition(':')[0]} has the unknown field {found[2]}. {suggest(found[2], fields)}"


@cache
def strategy_class() -> type[Message]:
    file = descriptor_pb2.FileDescriptorProto(name="strategy.proto", syntax="proto2")
    for name, members in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for member, number in members.items():
            enum.value.add(name=member, number=number)
    for line in files(__package__).joinpath("fields.txt").read_text().splitlines():
        if line[:1].isalpha():
            fields = file.message_type.add(name=line).field
        elif line.startswith(" "):
            name, kind, *default = line.split()
            label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
            field = fields.add(name=name, number=len(fields) + 1, label=label, default_value=next(iter(default), None))
            kind = kind.removesuffix("[]")
            if kind.islower():
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE, f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    result: type[Message] = message_factory.GetMessageClass(pool.FindMessageTypeByName("DistributedStrategy"))
    return result
