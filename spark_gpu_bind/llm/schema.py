"""A Spark type as the JSON that a model must write, and that JSON as a value of the type."""

import datetime
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

from pyspark.sql import types as T

from spark_gpu_bind.errors import DataError, SettingError

JsonSchema: TypeAlias = dict[str, Any]
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# Its JSON type, the Python types that it is parsed as, and what makes the value of one.
_SINGLE: dict[type[T.DataType], tuple[str, tuple[type, ...], Callable[[Any], object]]] = {
    T.StringType: ("string", (str,), str),
    T.BooleanType: ("boolean", (bool,), bool),
    T.IntegralType: ("integer", (int,), int),
    T.DecimalType: ("number", (int, Decimal), Decimal),
    T.FractionalType: ("number", (int, Decimal), lambda number: _finite(number)),
    T.DateType: ("string", (str,), datetime.date.fromisoformat),
}


@dataclass(frozen=True)
class Form:
    """What an answer must be: a value of `kind`, or with `choices` one of those texts."""

    kind: T.DataType
    schema: JsonSchema
    choices: Sequence[str] = ()

    @classmethod
    def of(cls, kind: T.DataType, choices: Sequence[str]) -> "Form | None":
        """None for free text. Raises SettingError for a type that JSON cannot hold."""
        if not isinstance(kind, T.StringType):
            if choices:
                raise SettingError(
                    "With `choices`, the answer is one of them. Leave out `returns`."
                )
            return cls(kind, _schema(kind))
        return cls(kind, {"type": "string", "enum": list(choices)}, choices) if choices else None

    @property
    def instruction(self) -> str:
        """A grammar only forbids. The model must also be told what is wanted."""
        return f"Answer only with JSON of this form: {_outline(self.schema)}"

    def read(self, text: str) -> object:
        """Raises DataError, whatever the engine has promised."""
        try:
            value = json.loads(text, parse_float=Decimal, object_pairs_hook=_without_repeats)
            if self.choices and value not in self.choices:
                raise ValueError("it is none of the choices")
            return _read(value, self.kind, nullable=False)
        except ValueError as error:
            raise DataError(
                f"The answer is not a {self.kind.simpleString()}, as {error}: {text!r:.200}"
            ) from None


def _schema(kind: T.DataType, nullable: bool = False) -> JsonSchema:
    if nullable:
        return {"anyOf": [_schema(kind), {"type": "null"}]}
    if isinstance(kind, T.StructType) and len(set(kind.names)) == len(kind) > 0:
        fields = {field.name: _schema(field.dataType, field.nullable) for field in kind}
        closed = {"required": kind.names, "additionalProperties": False}
        return {"type": "object", "properties": fields, **closed}
    if isinstance(kind, T.ArrayType):
        return {"type": "array", "items": _schema(kind.elementType)}
    if isinstance(kind, T.MapType) and isinstance(kind.keyType, T.StringType):
        return {"type": "object", "additionalProperties": _schema(kind.valueType)}
    for family, (name, *_) in _SINGLE.items():
        if isinstance(kind, family):
            return {"type": name} | ({"pattern": _DATE} if family is T.DateType else {})
    raise SettingError(
        f"A language model cannot answer with a {kind.simpleString()}. In `returns`, use strings, "
        "numbers, booleans and dates, in arrays, structs with distinct fields, and maps by string."
    )


def _outline(schema: JsonSchema) -> str:
    if "anyOf" in schema:
        return _outline(schema["anyOf"][0])
    if "enum" in schema:
        return " or ".join(map(quoted, schema["enum"]))
    if fields := schema.get("properties"):
        return f"{{{', '.join(f'{quoted(name)}: {_outline(of)}' for name, of in fields.items())}}}"
    if schema["type"] == "object":
        return f"{{string: {_outline(schema['additionalProperties'])}, ...}}"
    if schema["type"] == "array":
        return f"[{_outline(schema['items'])}, ...]"
    return '"YYYY-MM-DD"' if "pattern" in schema else str(schema["type"])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read(value: object, kind: T.DataType, nullable: bool) -> object:
    if value is None and nullable:
        return None
    if isinstance(kind, T.StructType) and isinstance(value, dict):
        if value.keys() != set(kind.names):
            raise ValueError(f"it has the fields {list(value)}")
        return {f.name: _read(value[f.name], f.dataType, f.nullable) for f in kind}
    if isinstance(kind, T.ArrayType) and isinstance(value, list):
        return [_read(each, kind.elementType, False) for each in value]
    if isinstance(kind, T.MapType) and isinstance(value, dict):
        return {key: _read(each, kind.valueType, False) for key, each in value.items()}
    for family, (_, parsed_as, make) in _SINGLE.items():
        if isinstance(kind, family) and type(value) in parsed_as:
            return make(value)
    raise ValueError(f"{value!r:.60} is no {kind.simpleString()}")


def _finite(number: int | Decimal) -> float:
    if abs(value := float(Decimal(number))) == float("inf"):
        raise ValueError("a number is too large")
    return value


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return fields
