import pytest
from harness import python

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.llm.engines import EngineChoice
from spark_gpu_bind.llm.sampling import Sampling


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "vlm"}, "Did you mean 'vllm'"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_new_tokens": 9}, "pass max_tokens"),
        ({"temperature": "0.5"}, "temperature is '0.5'"),
        ({"top_p": 90}, "top_p is 90"),
        ({"stop": ["a", ""]}, "none empty"),
        ({"choices": "yes,no"}, "use a list of texts"),
        ({"chat_template": "template.jinja"}, "a Jinja text"),
        ({"keep_cut_off": True}, "needs details=True"),
    ],
)
def test_a_wrong_argument_is_refused_on_the_driver(options, message):
    with pytest.raises(SettingError, match=message):
        sgb.llm_udf("some/model", **options)


def test_the_driver_imports_no_engine():
    program = """
        import sys, spark_gpu_bind as sgb
        made = sgb.llm_udf("some/model"), sgb.llm_udf("some/model", engine="transformers")
        assert all(isinstance(each, sgb.PredictUdf) for each in made)
        print([name for name in sys.modules if name.endswith(("_engine", "vllm", "transformers", "torch"))])
    """
    assert python(program).stdout.strip() == "[]"


def test_an_engine_is_shared_until_its_options_or_its_files_change(tmp_path, monkeypatch):
    def key(model, **options):
        return EngineChoice.of(model, "vllm", options).key()

    (folder := tmp_path / "model").mkdir()
    (folder / "weights").write_text("old")
    monkeypatch.chdir(tmp_path)
    first = key(folder, a=1, b=2)
    assert first == key("model", b=2, a=1) != key(folder, a=1, b=3)
    (folder / "weights").write_text("newer")
    assert key(folder, a=1, b=2) != first


def test_a_seed_gives_each_prompt_samples_of_its_own():
    seeds = [
        Sampling(temperature=1, seed=s).for_prompt([n], 9).seed for s in (0, 1) for n in (1, 2)
    ]
    assert len(set(seeds)) == 4 and seeds[0] == Sampling(5, 1, seed=0).for_prompt([1], 99).seed
    assert (Sampling.of({}).temperature, Sampling.of({"top_p": 0.9}).temperature) == (0, 1)
