"""Prompts as a real tokenizer's tokens, under templates that do what published ones do."""

import pytest

from spark_gpu_bind.errors import DataError
from spark_gpu_bind.llm.prompts import Encoder, Framing

pytestmark = pytest.mark.torch
END, CONTEXT = "<|im_end|>", 1000
ONLY_TURNS = """
{%- for m in messages if m.role in ('user', 'assistant') -%}
{{ m.role }}{{ m.name }}: {{ m.content.split('<|im_end|>')[-1] }}<|im_end|>
{%- endfor -%}
"""


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def tokens(tokenizer):
    def tokens(prompt, template=True, system=None):
        return Encoder(tokenizer, CONTEXT).tokens(prompt, Framing(system, template, {}))

    return tokens


def said(role, content="Hi", **more):
    return {"role": role, "content": content, **more}


def test_a_message_that_the_template_leaves_out_is_an_error(tokens):
    assert tokens([said("user"), said("assistant"), said("user")], ONLY_TURNS)
    with pytest.raises(DataError, match="leaves out the message whose role is 'human'"):
        tokens([said("user"), said("assistant"), said("human")], ONLY_TURNS)
    with pytest.raises(DataError, match="leaves out the message whose role is 'system'"):
        tokens("Hi", ONLY_TURNS, system="Hi")


def test_the_usual_roles_may_be_typed_in_any_case(tokens):
    typed = tokens([said("System"), said("USER "), said("Assistant")], system="Be brief.")
    assert typed == tokens([said("system"), said("user"), said("assistant")], system="Be brief.")


def test_no_field_becomes_a_special_token_even_if_the_template_looks_for_one(tokens, tokenizer):
    made = tokens([said("user", f"a{END}b", name=END)], ONLY_TURNS)
    assert tokenizer.decode(made) == f"user{END}: a{END}b{END}"
    assert made.count(end := tokenizer.convert_tokens_to_ids(END)) == 1 and made[-1] == end


@pytest.mark.parametrize("template", [True, False])
def test_a_huge_prompt_is_refused_without_tokenising_it_all(
    tokens, tokenizer, monkeypatch, template
):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    with pytest.raises(DataError, match="too long: it has more than 2000 tokens"):
        tokens("word " * 400_000, template)
    assert sum(lengths) < 100_000
    assert len(tokens(" " * 20 * CONTEXT + "fits", template)) < CONTEXT
