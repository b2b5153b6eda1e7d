"""A real small model through each engine: Transformers on the CPU, and both on a real GPU."""

import contextlib
import functools
import os
import signal
import types

import pytest
from harness import eventually, example, gone, real_cluster
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind import processes
from spark_gpu_bind.executor import resident
from spark_gpu_bind.executor.sampling.cards import Cards
from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.testing.faults import own_processes

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = "What is the capital of France? Answer in one sentence."
CHAT = "array<struct<role: string, content: string>>"
ON_GPU = [
    pytest.param(("cuda", name), marks=pytest.mark.hardware) for name in ("vllm", "transformers")
]
QUICK_START = {"enforce_eager": True, "attention_backend": "FLASH_ATTN"}


@pytest.fixture(scope="module", params=[("cpu", "transformers"), *ON_GPU], ids="-".join)
def llm(request):
    device, engine = request.param
    options = {"device": device, "engine": engine}
    options |= QUICK_START if engine == "vllm" else {"dtype": "float32"}
    if engine == "vllm":
        pytest.importorskip("vllm")
    shape = {"task_gpus": 0.5, "conf": {"spark.task.maxFailures": 1}}
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            spark = stack.enter_context(simulated_cluster(1, **shape)).spark
        else:
            spark = stack.enter_context(real_cluster(**shape))

        def table(values, kind="string"):
            # From a Python list it would be a stage of its own, which unloads an idle engine.
            import pyarrow as pa

            return spark.createDataFrame(pa.table({"x": values}), f"x {kind}")

        def answers(values, *more, kind="string", **settings):
            ask = sgb.llm_udf(MODEL, **options | settings).with_errors()
            return [row[0] for row in table(values, kind).select(ask("x", *more)).collect()]

        udf = functools.partial(sgb.llm_udf, MODEL, **options)
        yield types.SimpleNamespace(
            spark=spark, answers=answers, udf=udf, table=table, options=options
        )


def residents():
    return [pid for pid in own_processes() if processes.name(pid) == resident.NAME]


def test_prompts_chats_and_their_bad_rows(llm):
    long, essay = "word " * 9000, "Write a long essay on the history of Rome."
    good, null, too_long, cut = llm.answers(
        [CAPITAL, None, long, essay], max_tokens=14, details=True
    )
    assert "Paris" in good.result.answer and good.result.stop_reason == "stop"
    assert good.result.prompt_tokens > 30 and 2 < good.result.answer_tokens <= 14
    assert (null.result, null.error, too_long.result, cut.result) == (None,) * 4
    assert "The prompt is too long: it has 90" in too_long.error
    assert "cut off after 14 tokens. Raise `max_tokens`" in cut.error

    engines = residents()
    asked = [{"role": "user", "content": CAPITAL}]
    begun = [*asked, {"role": "assistant", "content": "The capital of France is"}]
    chats = [asked, begun, [], [{"role": "user", "content": None}]]
    same, continued, empty, half = llm.answers(chats, kind=CHAT, max_tokens=14)
    assert same.result == good.result.answer and continued.result.startswith(" Paris")
    assert "no messages" in empty.error and "needs a `role` and a `content`" in half.error
    assert len(engines) == 1 and residents() == engines


def test_a_system_prompt_stop_texts_and_settings_for_each_row(llm):
    def counted(*prompts, **settings):
        rows = llm.answers(list(prompts), details=True, keep_cut_off=True, max_tokens=1, **settings)
        return [row.result.prompt_tokens for row in rows]

    short, special = counted("a b", "a<|im_end|>", system="Hi")
    assert special > short + 2, "a special token's text stays text"
    assert counted("a b", system="Hi there")[0] == short + 1
    assert counted("a<|im_end|>", chat_template=False) == [2]

    counting = {"chat_template": False, "details": True, "keep_cut_off": True}
    (stopped,) = llm.answers(["1, 2, 3, 4,"], stop=[" 7"], **counting)
    assert (stopped.result.answer, stopped.result.stop_reason) == (" 5, 6,", "stop")
    lengths = F.struct((F.length("x") - 8).alias("max_tokens"))
    rows = llm.answers(["1, 2, 3, 4,", "1, 2, 3, 4, 5,", "1, 2, 3,"], lengths, **counting)
    assert [row.result and row.result.answer for row in rows] == [" 5,", " 6, 7,", None]
    assert rows[0].result.stop_reason == "length" and "max_tokens is 0" in rows[2].error


def test_tokens_are_counted(llm):
    rows = llm.answers([CAPITAL, None, "Hi"], max_tokens=3, details=True, keep_cut_off=True)
    counts = sgb.scoring_counts(llm.spark)[-1]
    answered = [row.result for row in rows if row.result]
    assert (counts.scorer, counts.rows, len(answered)) == ("SmolLM2-135M-Instruct", 3, 2)
    assert counts.prompt_tokens == sum(each.prompt_tokens for each in answered)
    assert counts.answer_tokens == sum(each.answer_tokens for each in answered)
    llm.answers([CAPITAL], max_tokens=2, concurrency=1)
    cut = sgb.scoring_counts(llm.spark)[-1]
    assert (cut.errors, cut.answer_tokens, cut.calls_in_flight) == (1, 2, 1)
    assert cut.calls_to_fill == counts.calls_to_fill > 1


def test_typed_answers(llm):
    notes = ["Maria is 34 years old.", "Kenji is 58 years old."]
    rows = llm.answers(notes, returns="name string, age int", max_tokens=40)
    assert [tuple(row.result) for row in rows] == [("Maria", 34), ("Kenji", 58)]
    (cut,) = llm.answers(notes[:1], returns="name string, age int", max_tokens=4)
    assert cut.result is None and "cut off" in cut.error
    labels = ["東京だ", "Zürich 🙂"]
    rows = llm.answers(
        [f"Name a city, number {n}." for n in range(4)], choices=labels, temperature=1, seed=1
    )
    assert {row.result for row in rows} <= set(labels)
    llm.udf("boolean").register(llm.spark, "is_true")
    assert llm.spark.sql("select is_true('Is water wet?')").first()[0] in (True, False)


def test_a_stream_is_answered(llm, tmp_path):
    llm.table([CAPITAL]).write.parquet(folder := str(tmp_path / "rows"))
    rows = llm.spark.readStream.schema("x string").parquet(folder)
    answered = llm.udf(max_tokens=14).with_column(rows, "y", "x", error_col="error")
    writer = answered.writeStream.format("memory").queryName("answered").trigger(availableNow=True)
    writer.option("checkpointLocation", str(tmp_path / "state")).start().awaitTermination()
    (row,) = llm.spark.table("answered").collect()
    assert "Paris" in row.y and row.error is None


def test_a_seed_repeats_samples_in_any_order_of_the_rows(llm):
    def sampled(prompts, **settings):
        settings |= {"temperature": 1.5, "max_tokens": 5, "details": True, "keep_cut_off": True}
        return [row.result.answer for row in llm.answers(prompts, top_k=50, **settings)]

    prompts = ["Name a colour.", "Tell me a story.", "Say anything."]
    first = sampled(prompts, seed=7)
    again = sampled(prompts[::-1], seed=7)[::-1]
    # vLLM's rounding depends on a row's neighbours, which can tip a close choice.
    assert sum(map(str.__eq__, first, again)) >= 3 - (llm.options["engine"] == "vllm")
    assert first != sampled(prompts, seed=8) and len(set(sampled(prompts[1:2] * 4))) > 1


def test_rows_that_join_and_leave_a_batch_get_what_generate_gives_each_alone(llm):
    if llm.options["engine"] == "vllm":
        pytest.skip("its kernels round differently")
    import transformers

    prompts = [f"{'Once more, ' * (n % 4)}the number {n} is" for n in range(9)]
    lengths = F.struct((F.length("x") % 7 + 2).alias("max_tokens"))
    settings = {"chat_template": False, "details": True, "keep_cut_off": True, "concurrency": 4}
    rows = llm.answers(prompts, lengths, repetition_penalty=1.2, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    for prompt, row in zip(prompts, rows, strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        made = model.generate(**given, max_new_tokens=len(prompt) % 7 + 2, repetition_penalty=1.2)
        assert row.result.answer == tokenizer.decode(made[0, given.input_ids.shape[1] :], True)


def test_what_no_row_can_mend_fails_the_job_even_with_an_error_column(llm):
    with pytest.raises(Exception, match=r"A prompt is 5\. Give a string column"):
        llm.answers([5], kind="long")
    with pytest.raises(Exception, match="'tokens' is no sampling setting"):
        llm.answers(["a"], F.struct(F.lit(1).alias("tokens")))
    with pytest.raises(Exception, match="has no folder /no/such/model"):
        llm.spark.range(1).select(sgb.llm_udf("/no/such/model", **llm.options)(F.lit("a"))).first()


def test_vllm_listens_on_loopback_only(llm):
    if llm.options["engine"] != "vllm":
        pytest.skip("it has no process of its own")
    import psutil

    assert "Paris" in llm.answers([CAPITAL])[0].result
    (model,) = map(psutil.Process, residents())
    sockets = [each for p in (model, *model.children(True)) for each in p.net_connections()]
    hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert model.children() and hosts <= {"127.0.0.1", "::1"}


def test_vllm_dies_starts_again_beside_another_context_and_leaves_the_gpu_empty(llm):
    if llm.options["engine"] != "vllm":
        pytest.skip("it has no process of its own")
    import psutil
    from harness import started

    uuid = sgb.audit(llm.spark).executors[0].gpus[0].uuid
    assert "Paris" in llm.answers([CAPITAL])[0].result
    (first,) = residents()
    (core,) = (p for p in psutil.Process(first).children(True) if "EngineCor" in p.name())
    core.kill()
    with pytest.raises(Exception, match=r"(?s)EngineError: vLLM's engine died.*EngineDeadError"):
        llm.answers([CAPITAL])
    assert gone(first)

    third = Cards().memory(uuid).total // 3
    hold = f"import torch; x = torch.empty({third}, dtype=torch.uint8, device='cuda'); print(); input()"
    with started(hold) as other:
        other.stdout.readline()

        rows = example("extraction").main(llm.spark, **llm.options)
        assert [(row.age, row.city) for row in rows[:2]] == [(34, "Lisbon"), (58, "Osaka")]
    assert "Paris" in llm.answers([CAPITAL])[0].result
    os.kill(residents()[0], signal.SIGTERM)
    assert eventually(lambda: not Cards().memory(uuid).holders)
