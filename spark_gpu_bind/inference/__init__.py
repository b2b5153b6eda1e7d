"""Scoring. In a query, each row is scored once, by one version of the model, and its result arrives
exactly or is that row's error. What a model starts ends with it.

    executor JVM (jvm/parts/)     | a task's worker
                                  |
    rows --lane or Arrow---------->  reading thread: cuts batches, while the Feed has room
                                  |      | Inputs.prepare, on that thread or on one for each batch
                                  |      |     <--parts--> preparers: a process for each core
                                  |      v
                                  |  Feed: a queue of batches, in order
                                  |      | Runner.run, on the main thread, which also ran `load`
                                  |      |     <--batches--> or, by a Window of threads, the GPU's
                                  |      v                   resident: a queue of batches, and the
    column <-------Arrow-----------  main thread             model on its main thread

A model with calls in flight runs on its event loop instead, in either process: see calls.py.

loop.py owns order, back-pressure, the search for a bad row and halving. contracts.py has what it
asks of the rest. A process that has loaded a model also has a watcher: see binding/offspring.py.
"""
