"""Builds protobuf's description of a strategy from fields.txt, so that no compiler and no generated code is needed."""

from functools import cache
from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

_Field = descriptor_pb2.FieldDescriptorProto
_ENUMS = {
    "Mode": {"COLLECTIVE": 1, "PS": 2, "PIPELINE": 3, "HETER": 4},
    "TableType": {"PS_SPARSE_TABLE": 0, "PS_DENSE_TABLE": 1},
}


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
