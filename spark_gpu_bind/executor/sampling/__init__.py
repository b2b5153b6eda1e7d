"""One process for each executor watches its GPUs, since NVML may not start in one that forks.

    front or worker --asks, client.py--> sampler.py --reads--> cards.py (NVML)
                                             |      --reads--> holds.py (the pool and the timeline)
                                             |      --reads--> executor/counts.py (the scorers)
                                             +--> usage.py, for the audit and for metrics.py

A front starts it, and starts another if it dies. It ends with the executor's JVM.
"""
