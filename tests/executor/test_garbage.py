from harness import python

OPENING = """
import gc, weakref
from spark_gpu_bind.executor.pool import garbage

class Cycle:
    def __init__(self):
        self.itself = self

garbage._SLOW_SECONDS = -1
collector = garbage.Collector()
gc.disable()
model = Cycle()
kept = weakref.ref(model)
collector.after_task()
"""


def test_a_tasks_own_garbage_goes_and_what_outlived_an_earlier_one_is_not_walked():
    code = "made = weakref.ref(Cycle()); collector.after_task(); print(made(), len(gc.get_objects()) < 99)"
    assert python(OPENING + code).stdout.split() == ["None", "True"]


def test_an_earlier_tasks_model_goes_when_a_task_collects():
    assert python(OPENING + "del model; gc.collect(); print(kept())").stdout.split() == ["None"]


def test_an_earlier_tasks_model_goes_in_time_without_that():
    code = "del model; collector._thorough_due = 0; collector.after_task(); print(kept())"
    assert python(OPENING + code).stdout.split() == ["None"]
