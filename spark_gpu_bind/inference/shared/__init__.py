"""`shared=True`: the GPU's resident holds the model, and its tasks are the clients.

client (a task's worker)                     server (executor/resident.py starts it)
  connects                        <------    an empty Reply, once it can no longer end as idle
  numbered Requests, each with    ------>
    parcels of Arguments          <------    a Reply, once all of a request's calls are in flight
                                  <------    a Reply, with a parcel if there is an Answer
  cuts the link                   ------>    cancels its calls
"""

import sys
from typing import NamedTuple

from spark_gpu_bind.inference.counters import EngineWork
from spark_gpu_bind.inference.failures import Fault
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.links import Link
from spark_gpu_bind.spark.job_files import JobFiles


class Opening(NamedTuple):
    scorer: UserModel
    files: JobFiles
    ticket: int


class Request(NamedTuple):
    """Without parcels, it only has the model loaded."""

    number: int
    opening: Opening | None  # only with the first on a link
    most_rows: int  # that are known to fit on the GPU


class Reply(NamedTuple):
    number: int = 0
    most_rows: int = sys.maxsize
    width: int = 1  # the requests that may be open at once
    only_started: bool = False
    problem: Fault | Exception | None = None  # an exception ends the task
    work: EngineWork | None = None  # since the last reply that had some
    share_for_cores: float = 0


ToServer = Link[Request, Reply]
ToClient = Link[Reply, Request]
