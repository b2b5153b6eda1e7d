"""Every function or value of Python or a library that this package replaces, and why.

A patch must go through `install`, which refuses any that is not listed here.
"""

_ENVIRONMENT = "Translate or refuse writes of CUDA_VISIBLE_DEVICES, so that they stay on its GPUs."
_CHILD = "Give a child this process's mask, whatever its environment or its command says."
_THREAD = "Put work on the GPU of the thread that gave it, since a new thread has none."
_HOST = "LOCAL_RANK is a CUDA ordinal here, so it cannot pick one rank on each host."

REASONS = {
    # In a bound process, and in a guarded driver: binding/mask/interception.py.
    "os.environ.__class__": f"{_ENVIRONMENT} Answer the libraries in binding/mask/reads.py.",
    "os.environb.__class__": _ENVIRONMENT,
    "os.putenv": _ENVIRONMENT,
    "os.unsetenv": _ENVIRONMENT,
    "os.system": _CHILD,
    "os.execve": _CHILD,
    "os.posix_spawn": _CHILD,
    "os.posix_spawnp": _CHILD,
    "subprocess.Popen.__init__": _CHILD,
    "subprocess._USE_POSIX_SPAWN": "Popen's own call of posix_spawn would translate a second time.",
    "_posixsubprocess.fork_exec": "multiprocessing and joblib start children without Popen.",
    "posix.*": "A driver's `from os import system` arrives in a task as posix.system, and so on.",
    # In select mode, and in a task with several GPUs: binding/threads.py.
    "threading.Thread.start": _THREAD,
    "concurrent.futures.ThreadPoolExecutor.submit": _THREAD,
    "multiprocessing.pool.ThreadPool.*": _THREAD,
    "queue.Queue.get": "A hand-made pool that outlives a task is still on that task's GPU.",
    # In the hook's daemon: spark/daemon_internals.py.
    "pyspark.daemon.manager": "Install the hook last, after a chained daemon's own changes.",
    "pyspark.daemon.worker": "Run a front in each fork, in place of Spark's worker.",
    # In a worker: spark/worker_internals.py and spark/task_start.py.
    "pyspark.daemon.worker_main": "Replay the header that the front has read (older Sparks).",
    "pyspark.worker.main": "The same, where the daemon imports its worker module after the fork.",
    "pyspark.worker_util.add_path": "The only call between a task's context and its user code.",
    "pyspark.worker.add_path": "The same, in Spark 3.5.",
    "pyspark.resource.ResourceInformation.__init__": "Spark up to 4.1 drops all resources but one.",
    "pyspark.serializers.SpecialLengths.END_OF_STREAM": "End a worker without failing its task.",
    # In a worker that scores: spark/result_stream.py.
    "pyspark.ArrowStreamSerializer.dump_stream": "Small results would wait for its buffer to fill.",
    # In a worker that scores, before Spark 4.1: spark/pandas_bypass.py.
    "pyspark.ArrowStreamPandasUDFSerializer.arrow_to_pandas": "pandas rounds integers with nulls.",
    "pyspark.ArrowStreamPandasUDFSerializer._create_batch": "pandas has no null struct.",
    # In a rank, and in a worker under MEMORY_SHARE: import_watch.py.
    "sys.meta_path": "A library takes a patch or a memory limit only once it is imported.",
    # In a rank: gang/rank/output.py.
    "sys.stdout": "Copy what the rank prints to the driver.",
    "sys.stderr": "The same, and what it logs.",
    # In a rank that imports a trainer: gang/rank/host_leader.py.
    "accelerate.PartialState.is_local_main_process": _HOST,
    "transformers.TrainingArguments.should_log": _HOST,
    "transformers.TrainingArguments.should_save": _HOST,
    "transformers.Trainer.is_local_process_zero": _HOST,
    "transformers.modeling_utils.is_local_dist_rank_0": _HOST,
    "lightning._DataConnector.prepare_data": _HOST,
    "torch.fsdp._init_intra_and_inter_node_groups": "It takes the GPUs in view for a host's ranks.",
    # In a rank that imports a trainer: gang/rank/trainers/.
    "accelerate.accelerator.prepare_data_loader": "It would shard the rank's own rows again.",
    "accelerate.Accelerator.gather_for_metrics": "The ranks' batches differ in size.",
    "accelerate.accelerator.save_accelerator_state": "Its state lacks the dataset's epoch.",
    "accelerate.accelerator.load_accelerator_state": "The same.",
    "lightning._FitLoop.setup_data": "It tells an IterableDataset nothing of its epoch.",
    "lightning._TrainingEpochLoop.on_run_start": "It resumes an epoch from its first batch.",
    # In rank 0 of `run`: gang/rank/interfaces.py.
    "torch.distributed.rendezvous.TCPStore": "Given no socket, it listens on every interface.",
    # In a rank of a fit, while it joins or leaves its peers: xgboost/fit/listeners.py.
    "libxgboost.bind": "XGBoost listens on every interface, and has no setting for that.",
    "libxgboost.connect": "Learn the address that peers will use, and find the listener there.",
    # In a rank that has called ctx.dataset: gang/rank/dataset.py.
    "torch.utils.data.DataLoader.__iter__": "A worker's copy of a dataset forgets its epochs.",
    # In a guarded driver: spark/driver_internals.py.
    "pyspark.SparkContext.__init__": "Give GPUs back to local executors that have no hook.",
    # On the one builder that was given to `configure`: driver/configure.py.
    "pyspark.sql.SparkSession.Builder.getOrCreate": "The master and other settings may come later.",
    # In a driver that `configure` has set up for spark-rapids: driver/rapids.py.
    "pyspark.sql.conf.RuntimeConfig.set": "Refuse its Python GPU support, with the remedy.",
}


def install(target: str, owner: object, replacement: object) -> None:
    """Replace the attribute of `owner` that the last part of `target` names."""
    home, _, name = target.rpartition(".")
    if target not in REASONS and f"{home}.*" not in REASONS:
        raise KeyError(f"{target} is not listed in {__name__}. Add it there, with its reason.")
    setattr(owner, name, replacement)
