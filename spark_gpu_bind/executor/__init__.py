"""The executor hook, which binds each task before any of its code runs.

CUDA fixes a process's mask for life, and Spark reuses Python workers with no regard to GPUs. So the
process that Spark takes for its worker is only a front, which routes each task to a bound worker.

    executor JVM
      | starts                      supervisor.py
      v
    daemon (Spark's own) ------------------------------------------+
      | forks one for each connection                              | adopts, and ends
      v                                                            v
    front                                                        worker, masked to GPU 0
      1. reads the task's header    protocol/header.py           worker, masked to GPU 1
      2. resolves its addresses     pool/choice.py               ...
      3. claims or forks a worker   pool/admission.py, registry.py
      4. lends it Spark's socket    protocol/handoff.py   ---->  5. runs the task    pool/worker.py
      7. records the task           timeline.py           <----  6. says how it ended

Rows pass between the JVM and the worker directly. Spark cancels a task by killing the front, and
the kernel then kills the worker. All of an executor's Python processes share one private folder.

Before step 3, failed_gpus.py refuses a card that has failed, and pool/eviction.py ends idle
workers that hold much of its memory. Both learn that from the process in sampling/. On an exclusive
GPU, the task first waits for its turn in pool/exclusive.py.

Where there is no front, a process binds itself: in_place.py serves single-use workers, and
decorator.py serves `on_gpu` on a cluster without the hook.

Tasks may also leave their GPUs to one process that serves them all: see resident.py.
"""
