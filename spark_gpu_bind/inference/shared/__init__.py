"""`shared=True`: the GPU's resident holds the model, and its tasks are the clients.

client (a task's worker)                     server (executor/resident.py starts it)
  connects                        <------    a welcome, once it can no longer end as idle
  an Opening the first time,      ------>
    the most rows that fit,       <------    for no parcels, the most rows that are known to fit;
    and parcels of Arguments                 else an Answer, a Fault, or an error that ends the task
"""

from typing import NamedTuple

from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.spark.job_files import JobFiles


class Opening(NamedTuple):
    scorer: UserModel
    files: JobFiles
    ticket: int
