"""The Transformers engine on small models with random weights, against each row by itself."""

import asyncio
import random
import shutil

import pytest
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.binding.assignment import CPU
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.llm.engines.transformers_engine import TransformersEngine
from spark_gpu_bind.llm.sampling import Sampling
from spark_gpu_bind.testing import simulated_cluster

pytestmark = pytest.mark.torch
WORDS = 200
SMALL = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SWITCHING = {"original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE}


def saved(folder, kind, maker="AutoModelForCausalLM", **settings):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    (model := getattr(transformers, maker).from_config(config).eval()).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return model


def alone(model, prompt, length):
    """Without a batch or a cache."""
    import torch

    tokens = list(prompt)
    for _ in range(length):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("gemma2", {"sliding_window": 8}), ("phi3", SWITCHING), ("ergo", {})],
    ids=["learnt positions", "sliding window", "positions that switch", "only `cache`"],
)
def test_a_rows_answer_does_not_depend_on_its_neighbours(tmp_path, kind, settings):
    import transformers

    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this Transformers is older than the architecture")
    model, chance = saved(tmp_path, kind, **settings), random.Random(0)
    engine, room = TransformersEngine(str(tmp_path), CPU, {}), asyncio.Semaphore(4)
    rows = [
        (chance.choices(range(1, WORDS), k=chance.randint(2, 20)), chance.randint(2, 12))
        for _ in range(16)
    ]

    async def answer(prompt, length):
        async with room:
            made = await engine.generate(prompt, Sampling(max_tokens=length), None)
        return list(map(int, made.text.split()))

    async def answers():
        return await asyncio.gather(*(answer(*row) for row in rows))

    assert asyncio.run(answers()) == [alone(model, *row) for row in rows]


def test_a_model_that_would_get_random_weights_is_refused(tmp_path):
    saved(tmp_path, "llama", "AutoModelForSequenceClassification")
    with pytest.raises(SettingError, match=r"has no weights for lm_head\.weight"):
        TransformersEngine(str(tmp_path), CPU, {})


@pytest.mark.parametrize(("kind", "maker"), [("bart", "Seq2SeqLM"), ("mamba", "CausalLM")])
def test_a_model_that_cannot_be_told_its_rows_positions_is_refused(tmp_path, kind, maker):
    saved(tmp_path, kind, f"AutoModelFor{maker}", decoder_layers=1)
    with pytest.raises(SettingError, match=r"cannot run .*ForCausalLM.* use predict_udf"):
        TransformersEngine(str(tmp_path), CPU, {})


def test_a_folder_that_is_saved_again_fails_its_query_and_serves_the_next(tmp_path):
    saved(old := tmp_path / "old", "llama")
    saved(new := tmp_path / "new", "llama", initializer_range=0.5)
    options = {"engine": "transformers", "device": "cpu", "merge_partitions": False}
    ask = sgb.llm_udf(old, max_tokens=6, details=True, keep_cut_off=True, **options)

    def save_again(answer):
        shutil.copytree(new, tmp_path / "copy")
        (tmp_path / "copy/model.safetensors").replace(old / "model.safetensors")
        shutil.rmtree(tmp_path / "copy")
        return answer

    with simulated_cluster(1, conf={"spark.task.maxFailures": 1}) as cluster:
        answers = cluster.spark.range(0, 2, 1, 2).select(ask(F.lit("7")).answer.alias("text"))
        first, same = answers.collect()
        with pytest.raises(Exception, match="changed during this query"):
            print(answers.select(F.udf(save_again)("text")).collect())
        assert first == same != answers.first()
