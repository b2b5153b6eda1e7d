import sys
import zipfile

import pydantic
import pytest
from harness import python
from sklearn.feature_extraction.text import TfidfVectorizer

from spark_gpu_bind.storage.fingerprint import fingerprint

PROGRAM = """
import argparse, collections, dataclasses, enum, functools, logging, pathlib, pickle, re, numpy
from pyspark import cloudpickle
from spark_gpu_bind.storage.fingerprint import fingerprint

class Size(enum.Enum):
    S, M, L = range(3)

@dataclasses.dataclass
class Config:
    rate: float
    sizes: frozenset = frozenset(Size)

def make(rate=1, config=Config(1), args=argparse.Namespace(rate=1)):
    class Schedule:
        words, place = {"a", "b", "c"}, pathlib.Path("p")
        def __init__(self):
            super().__init__()
            self.me, self.rates = self, numpy.array([rate])
    schedule, others = Schedule(), (logging.getLogger("a"), re.compile("a"), collections.deque())
    def train(ctx, decay=0):
        class Local:
            pass
        return SCALE, schedule, config, args, others, ctx.rows, __file__, ctx in {"d", "e", "f"}
    return train

SCALE, rows = 1, id(make)
first = fingerprint(make())
pickle.loads(cloudpickle.dumps(Config(1)))  # as when a rank returns one
assert fingerprint(make()) == first
variants = [make(2), make(config=Config(2)), make(args=argparse.Namespace(rate=2))]
variants += [functools.partial(make(), decay=n) for n in (1, 2)] + [lambda: 1, lambda: 2]
print(first, *map(fingerprint, variants))
SCALE = 2
print(fingerprint(make()))
"""


def test_it_outlives_its_process_and_tells_parameters_and_code_apart():
    first, second = (
        python("\n" * n + f"__file__ = '/tmp/{n}.py'" + PROGRAM, PYTHONHASHSEED=str(n)).stdout
        for n in (1, 2)
    )
    assert first == second and len(set(first.split())) == 9


@pytest.mark.parametrize("zipped", [False, True])
def test_it_follows_the_users_modules_wherever_they_lie_and_imports_none(
    tmp_path, monkeypatch, zipped
):
    def train(ctx):
        import my_trainer.loop

        return my_trainer.loop.run(ctx)

    digests = []
    for n, rate in enumerate(["1", "1  # a remark\n\n", "0.5"]):
        sources = {
            "my_trainer/__init__.py": "raise ImportError('the driver has no GPU')",
            "my_trainer/loop.py": "import numpy\ndef run(ctx):\n from . import config",
            "my_trainer/config.py": f"RATES = dict(first={rate}\n)",
            "my_trainer/unused.py": f"NUMBER = {n}",
        }
        with zipfile.ZipFile(path := tmp_path / f"{n}.zip", "w") as archive:
            for name, source in sources.items():
                archive.writestr(name, source)
            archive.extractall(tmp_path / str(n))
        monkeypatch.syspath_prepend(path if zipped else tmp_path / str(n))
        digests.append(fingerprint(train))
    assert digests[0] == digests[1] != digests[2]


def test_a_deep_or_tangled_value_has_one():
    def chain(end):
        for _ in range(300):
            end = [end, end]
        return end

    assert fingerprint(chain(1)) == fingerprint(chain(1)) != fingerprint(chain(2))


@pytest.mark.xgboost_versions  # which CI runs on Python 3.12
@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="the key holds bytecode")
def test_the_key_of_xgboosts_format_2_is_what_fc57db8_computed():
    program = """
        import dataclasses, pathlib
        from spark_gpu_bind.xgboost.fit.old_checkpoints import format_2_key
        @dataclasses.dataclass
        class Callback:
            folder: pathlib.PurePath
            def after(self):
                return super().after(), self.folder, {"a", "b"}, dataclasses.fields
        folder, callback = 1, Callback(pathlib.PurePath("p"))
        print(format_2_key([[lambda: callback], callback, Callback]))
    """
    assert python(program).stdout.strip() == "030e3e02baf327de"


@pytest.mark.torch
def test_a_tensor_counts_by_its_values():
    import torch

    def digest(seed):
        torch.manual_seed(seed)
        models.append(torch.nn.Linear(2, 2).bfloat16())
        models.append(torch.randint(999, (3,)).to(torch.uint16))
        return fingerprint(models[-2]), fingerprint(models[-1])

    models = []
    assert digest(1) == digest(1) and not {*digest(1)} & {*digest(2)}


def test_addresses_that_libraries_keep_make_no_difference_but_a_functions_attributes_do():
    def digest(rate=1, text="cat", decay=0):
        class Config(pydantic.BaseModel):
            lr: float = rate

        def train():
            pass

        train.decay = decay
        alive.append([Config(), TfidfVectorizer(stop_words=["the", "an"]).fit([text]), train])
        return fingerprint(alive[-1])

    alive = []
    assert digest() == digest() not in (digest(rate=2), digest(text="dog"), digest(decay=1))
