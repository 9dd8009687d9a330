"""A protobuf message as a dict that checks what it is given and writes it through."""

import difflib
import numbers
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

_KINDS: dict[int, tuple[Any, str]] = {
    FieldDescriptor.TYPE_BOOL: (bool, "True or False"),
    FieldDescriptor.TYPE_STRING: (str, "text"),
    FieldDescriptor.TYPE_FLOAT: (numbers.Real, "a number"),
    FieldDescriptor.TYPE_DOUBLE: (numbers.Real, "a number"),
}


class Section(MutableMapping[str, Any]):
    """A live view of part of a strategy, such as `strategy.amp_configs`. Its keys are attributes too."""

    _message: Any
    _path: str

    def __init__(self, message: Any, path: str) -> None:
        vars(self).update(_message=message, _path=path)

    def __getitem__(self, name: str) -> Any:
        field, value = self._field(name, KeyError), getattr(self._message, name)
        if field.message_type is not None:
            path = f"{self._path}{name}."
            return tuple(Section(item, path) for item in value) if field.is_repeated else Section(value, path)
        if field.is_repeated:
            return value
        if field.enum_type is not None:
            return field.enum_type.values_by_number[value].name
        return float(str(np.float32(value))) if field.type == field.TYPE_FLOAT else value  # 0.8, not 0.800000011.

    def __setitem__(self, name: str, value: Any) -> None:
        """A dict is merged into its section, and a list replaces the old one. A faulty value changes nothing."""
        given = type(self._message)()
        Section(given, self._path)._set(name, value)
        self._set(name, Section(given, self._path)[name] if self._field(name).is_repeated else value)

    def __delitem__(self, name: str) -> None:
        self._message.ClearField(self._field(name, KeyError).name)

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in self._message.DESCRIPTOR.fields)

    def __len__(self) -> int:
        return len(self._message.DESCRIPTOR.fields)

    def __getattr__(self, name: str) -> Any:
        if "_message" not in vars(self):  # While it is being copied.
            raise AttributeError(name)
        return self[self._field(name, AttributeError).name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[self._field(name, AttributeError).name] = value

    def __repr__(self) -> str:
        return repr(dict(self))

    def given(self) -> dict[str, Any]:
        """The fields that have been set."""
        return {field.name: self[field.name] for field, _ in self._message.ListFields()}

    def _field(self, name: object, error: type[Exception] = ValueError) -> Any:
        fields = self._message.DESCRIPTOR.fields_by_name
        if not isinstance(name, str) or name not in fields:
            raise error(f"A strategy has no field {self._path}{name}. {suggest(str(name), fields)}")
        return fields[name]

    def _set(self, name: str, value: Any) -> None:
        field, path = self._field(name), self._path + name
        if field.is_repeated:
            if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
                raise ValueError(f"{path} is {value!r}, but it must be a list.")
            items, target = list(value), getattr(self._message, name)
            del target[:]
            for item in items:
                if field.message_type is None:
                    target.append(_checked(field, item, f"An item of {path}"))
                else:
                    Section(target.add(), f"{path}.")._merge(item)
        elif field.message_type is not None:
            self[name]._merge(value)
        else:
            setattr(self._message, name, _checked(field, value, path))

    def _merge(self, values: object) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{self._path[:-1]} is {values!r}, but it must be a dict.")
        self._message.SetInParent()
        for name, value in (values.given() if isinstance(values, Section) else values).items():
            self[name] = value


def _checked(field: Any, value: Any, what: str) -> Any:
    if (enum := field.enum_type) is not None:
        if not isinstance(value, str | int) or value not in list(enum.values_by_name) + list(enum.values_by_number):
            raise ValueError(f"{what} is {value!r}, but it must be one of: {', '.join(enum.values_by_name)}.")
        return enum.values_by_name[value].number if isinstance(value, str) else value
    kind, words = _KINDS.get(field.type, (numbers.Integral, "a whole number"))
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
        raise ValueError(f"{what} is {value!r}, but it must be {words}.")
    if kind is numbers.Integral:
        least, end = {field.TYPE_UINT32: (0, 2**32), field.TYPE_UINT64: (0, 2**64)}.get(field.type, (-(2**31), 2**31))
        if not least <= value < end:
            raise ValueError(f"{what} is {value}, but it must be from {least} to {end - 1}.")
    return value


def suggest(name: str, names: Iterable[str]) -> str:
    names = list(names)
    close = difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {close[0]}?" if close else f"The fields there are: {', '.join(names)}."
