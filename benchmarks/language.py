"""Answer the same prompts with vLLM alone, through llm_udf, and through Ray Data.

`engine` gets all prompts at once, which is the limit. `fractions` and `whole` are llm_udf, where a
task holds one core's share of the GPU or all of it. Weights are random and never end an answer, so
each row states its answer's length.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from alone import in_own_process
from bench import python_mib, sampling
from spark_engines import cluster

PARTITIONS, TEMPLATE_TOKENS = 64, 3
SHAPES = {  # hidden size, feed-forward size, layers, heads, key heads, words
    "3b": (3072, 8192, 28, 24, 8, 128_256),  # as Llama 3.2 3B
    "tiny": (256, 512, 2, 4, 4, 4096),
}
ENGINE = {"load_format": "dummy", "max_model_len": 2048, "enable_prefix_caching": False}
ON_GPU = {"max_num_seqs": 512, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.85}
ON_GPU |= {"attention_backend": "FLASH_ATTN"}
# Every step is a CUDA graph. Otherwise the host's CPU, and not the GPU, sets the engine's speed.
GRAPHS = [1, 2, 4, 8, 16, 32, *range(64, 2049, 64)]
ON_GPU["compilation_config"] = {
    "mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": GRAPHS
}  # fmt: skip
ON_CPU = {"max_num_seqs": 64, "gpu_memory_utilization": 0.15, "enforce_eager": True}
CPU_WORKER = "VLLM::Worker"  # of vLLM's CPU build, whose memory stands for the GPU's
VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
VARIABLES |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_LOGGING_LEVEL": "WARNING"}


def write_model(folder, shape):
    import tokenizers

    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    config = dict(zip([*names.split(), "num_key_value_heads", "vocab_size"], shape, strict=True))
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config |= {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": None}
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(shape[-1])}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}w1 {{ message.content }} w2 {% endfor %}w3"
    loading = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(loading))
    (folder / "config.json").write_text(json.dumps(config))


def write_rows(folder, rows, words, longest):
    """The tokens to read and to make.

    Each file has the same lengths, or the last long answer would be a contender's luck.
    """
    random, size = np.random.default_rng(0), rows // PARTITIONS
    logs = [statistics.NormalDist(4.4, 0.8).inv_cdf((n + 0.5) / size) for n in range(size)]
    lengths = random.permutation(np.exp(logs).clip(4, longest).astype(int))
    folder.mkdir()
    read = 0
    for file in range(PARTITIONS):
        prompts = (random.integers(4, words, random.integers(32, 200)) for _ in range(size))
        texts = [" ".join(f"w{n}" for n in prompt) for prompt in prompts]
        read += sum(len(text.split()) + TEMPLATE_TOKENS for text in texts)
        table = pa.table({"prompt": texts, "max_tokens": lengths})
        pq.write_table(table, folder / f"{file:02}.parquet")
    return read, int(lengths.sum()) * PARTITIONS


def chat(row):
    return [{"role": "user", "content": row["prompt"]}]


def engine_alone(model, options, device):
    from vllm import LLM, SamplingParams

    engine = LLM(model, **options)

    def job(folder):
        rows = pq.read_table(folder).to_pylist()
        asked = [SamplingParams(max_tokens=row["max_tokens"], temperature=0) for row in rows]
        answers = engine.chat(list(map(chat, rows)), asked, use_tqdm=False)
        read = sum(len(answer.prompt_token_ids) for answer in answers)
        return (read, sum(len(answer.outputs[0].token_ids) for answer in answers)), None

    yield job


def on_spark(task_share, model, options, device):
    from pyspark.sql import functions as F

    import spark_gpu_bind as sgb

    conf = {"spark.sql.files.maxPartitionBytes": "4m"}  # so that each file is a partition
    with cluster(task_share, device, len(os.sched_getaffinity(0)), conf) as spark:
        ask = sgb.llm_udf(model, device=device, details=True, keep_cut_off=True, **options)
        answer = ask("prompt", F.struct("max_tokens"))
        tokens = [F.sum(answer.prompt_tokens), F.sum(answer.answer_tokens)]

        @functools.cache
        def read(folder):
            table = spark.read.parquet(folder)
            assert table.rdd.getNumPartitions() == PARTITIONS
            return table

        yield lambda folder: (tuple(read(folder).select(tokens).first()), None)


def ray_data(model, options, device):
    """It starts an engine for each job, so it is timed from its first request to its last row."""
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    # By default it keeps only 256 rows in flight, which is half of what the engine runs.
    enough = {"batch_size": 64, "max_concurrent_batches": 64, "log_engine_metrics": False}
    if device == "cpu":
        enough["placement_group_config"] = {"bundles": [{"CPU": 1}]}
    config = vLLMEngineProcessorConfig(model_source=model, engine_kwargs=options, **enough)

    def request(row):
        sampling = {"max_tokens": row["max_tokens"], "temperature": 0}
        return {"messages": chat(row), "sampling_params": sampling}

    def result(row):
        times = {"asked": row["metrics"]["arrival_time"], "done": time.time()}
        return {"read": row["num_input_tokens"], "made": row["num_generated_tokens"], **times}

    def job(folder):
        rows = ray.data.read_parquet(folder, override_num_blocks=PARTITIONS)
        rows = build_processor(config, preprocess=request, postprocess=result)(rows).take_all()
        seconds = max(row["done"] for row in rows) - min(row["asked"] for row in rows)
        return tuple(sum(row[kind] for row in rows) for kind in ("read", "made")), seconds

    quiet = {"include_dashboard": False, "logging_level": "ERROR"}
    with ray.init(
        num_cpus=max(len(os.sched_getaffinity(0)), 8), _node_ip_address="127.0.0.1", **quiet
    ):
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield job


CONTENDERS = {
    "engine": engine_alone,
    "fractions": functools.partial(on_spark, "fractions"),
    "whole": functools.partial(on_spark, "whole"),
    "ray": ray_data,
}


def measure(name, model, device, folders, memory):
    """For each folder: the tokens, the timed and all seconds, and the most MiB of all Python."""
    os.environ.update(VARIABLES)
    figures, options = [], ENGINE | (ON_GPU if device == "cuda" else ON_CPU)
    for job in CONTENDERS[name](model, options, device):
        for folder in folders:
            start, sizes = time.time(), [0]
            with sampling(lambda sizes=sizes: memory and sizes.append(python_mib(CPU_WORKER))):
                tokens, own_seconds = job(folder)
            seconds = time.time() - start
            figures.append((tokens, own_seconds or seconds, seconds, max(sizes)))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    parser.add_argument("--rows", type=int, nargs="+", default=[4096], help="for each timed job")
    parser.add_argument("--longest", type=int, default=1000, help="answer, in tokens")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--memory", action="store_true", help="show host memory, and no speed")
    parser.add_argument("--seconds", type=int, default=1800, help="the most for one engine")
    options, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        write_model(model := Path(scratch, "model"), shape := SHAPES[options.shape])
        write_rows(warm_up := Path(scratch, "warm-up"), min(1024, *options.rows), shape[-1], 8)
        tokens = {
            n: write_rows(Path(scratch, str(n)), n, shape[-1], options.longest)
            for n in set(options.rows)
        }
        folders = [f"{scratch}/{rows}" for rows in options.rows]
        for name in options.engines:
            jobs = folders if name == "ray" else [str(warm_up), *folders]
            work = functools.partial(
                measure, name, str(model), options.device, jobs, options.memory
            )
            if not (figures := in_own_process(work, options.seconds)):
                failed.append(name)
                continue
            for rows, ((read, made), seconds, job, host) in zip(
                options.rows, figures[-len(folders) :], strict=True
            ):
                speed = f"{seconds:6.1f} s {made / seconds:8,.0f} tokens/s   whole job {job:.1f} s"
                shown = f"host {host:,} MiB" if options.memory else speed
                print(f"{name:10} {rows:7,} rows   {shown}", flush=True)
                if (read, made) != tokens[rows]:
                    raise SystemExit(f"{name} read and made {read, made}, not {tokens[rows]}.")
    if failed:
        raise SystemExit(f"These engines failed, as printed above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
