"""A schema of llm/schema.py as a pattern of bytes. None is recursive, so that is enough."""

import re
from typing import Any

from spark_gpu_bind.llm.schema import JsonSchema, quoted

_INTEGER = r"-?(?:0|[1-9][0-9]*)"
_SINGLE = {
    "string": r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"',
    "integer": _INTEGER,
    "number": _INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "boolean": "(?:true|false)",
    "null": "null",
}


def pattern_of(schema: JsonSchema) -> Any:
    """Unlike `re`, Transformers' own `regex` can tell whether a text could still come to match."""
    import regex

    return regex.compile(source_of(schema))


def source_of(schema: JsonSchema) -> bytes:
    return f" ?{_source(schema)}".encode()


def _source(schema: JsonSchema) -> str:
    if "anyOf" in schema:
        return f"(?:{'|'.join(map(_source, schema['anyOf']))})"
    if "enum" in schema:
        return f"(?:{'|'.join(re.escape(quoted(text)) for text in schema['enum'])})"
    if "pattern" in schema:
        return f'"{schema["pattern"]}"'
    if fields := schema.get("properties"):
        pairs = (f"{re.escape(quoted(name))}: {_source(of)}" for name, of in fields.items())
        return rf"\{{{', '.join(pairs)}\}}"
    if schema["type"] == "object":
        pair = f"{_SINGLE['string']}: {_source(schema['additionalProperties'])}"
        return rf"\{{(?:{pair}(?:, {pair})*)?\}}"
    if schema["type"] == "array":
        item = _source(schema["items"])
        return rf"\[(?:{item}(?:, {item})*)?\]"
    return _SINGLE[schema["type"]]
