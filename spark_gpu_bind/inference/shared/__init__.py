"""`shared=True`: the GPU's resident holds the model, and its tasks are the clients.

client (a task's worker)                     server (executor/resident.py starts it)
  connects                        <------    an empty Reply, once it can no longer end as idle
  a Request, with                 ------>
    parcels of Arguments          <------    a Reply, with a parcel if there is an Answer
"""

import sys
from typing import NamedTuple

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

    opening: Opening | None  # only with the first on a link
    most_rows: int  # that are known to fit on the GPU


class Reply(NamedTuple):
    most_rows: int = sys.maxsize
    problem: Fault | Exception | None = None  # an exception ends the task


ToServer = Link[Request, Reply]
ToClient = Link[Reply, Request]
