import datetime
import json
import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import types as T

from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.llm.engines.grammar import source_of
from spark_gpu_bind.llm.schema import Form

TEXTS = st.text(max_size=4)
SINGLE = {
    T.StringType(): TEXTS,
    T.BooleanType(): st.booleans(),
    T.LongType(): st.integers(-(2**63), 2**63 - 1),
    T.DoubleType(): st.floats(allow_nan=False, allow_infinity=False),
    T.DateType(): st.dates(),
}
PERSON = T.StructType().add("name", "string", nullable=False).add("age", "integer")


def nested(kinds):
    fields = st.dictionaries(TEXTS, st.tuples(kinds, st.booleans()), min_size=1, max_size=3)
    structs = fields.map(lambda f: T.StructType([T.StructField(n, *of) for n, of in f.items()]))
    return structs | kinds.map(T.ArrayType) | kinds.map(lambda k: T.MapType(T.StringType(), k))


def values_of(kind, nullable=False):
    if nullable:
        return st.none() | values_of(kind)
    if isinstance(kind, T.StructType):
        return st.tuples(*(values_of(f.dataType, f.nullable) for f in kind)).map(
            lambda row: dict(zip(kind.names, row, strict=True))
        )
    if isinstance(kind, T.ArrayType):
        return st.lists(values_of(kind.elementType), max_size=3)
    if isinstance(kind, T.MapType):
        return st.dictionaries(TEXTS, values_of(kind.valueType), max_size=3)
    return SINGLE[kind]


@given(nested(st.recursive(st.sampled_from(list(SINGLE)), nested, max_leaves=4)), st.data())
def test_every_value_of_a_type_fits_its_grammar_and_is_read_exactly(kind, data):
    value, form = data.draw(values_of(kind)), Form.of(kind, ())
    text = json.dumps(value, ensure_ascii=False, default=datetime.date.isoformat)
    assert re.fullmatch(source_of(form.schema), text.encode()) and form.read(text) == value
    cut = text[: data.draw(st.integers(0, len(text) - 1))]
    assert not re.fullmatch(source_of(form.schema), cut.encode())
    with pytest.raises(DataError):
        form.read(cut)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "null",
        '{"name": "A"}',
        '{"name": null, "age": 4}',
        '{"name": "A", "age": "45"}',
        '{"name": "A", "age": 4.5}',
        '{"name": "A", "age": true}',
        '{"name": "A", "age": NaN}',
        '{"name": "A", "age": 4, "age": 5}',
        '{"name": "A", "age": 4, "more": 5}',
    ],
)
def test_an_answer_that_misses_the_type_is_refused(text):
    form = Form.of(PERSON, ())
    assert not re.fullmatch(source_of(form.schema), text.encode())
    with pytest.raises(DataError, match=r"The answer is not a struct<name:string,age:int>, as "):
        form.read(text)


def test_single_values():
    assert Form.of(T.DecimalType(30, 20), ()).read("0.1") == Decimal("0.1")
    assert Form.of(T.StringType(), ()) is None
    assert Form.of(T.StringType(), ["a.", "é"]).read('"é"') == "é"
    for kind, choices, text in [
        (T.DoubleType(), (), "1e999"),
        (T.DateType(), (), '"2026-02-30"'),
        (T.StringType(), ["a."], '"ab"'),
    ]:
        with pytest.raises(DataError):
            Form.of(kind, choices).read(text)


def test_a_type_that_json_lacks_is_refused():
    with pytest.raises(SettingError, match="cannot answer with a binary"):
        Form.of(T.StructType().add("photo", "binary"), ())
