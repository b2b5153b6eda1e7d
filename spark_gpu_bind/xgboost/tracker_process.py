"""The process that runs XGBoost's tracker. It prints the workers' arguments as one JSON line."""

import json
import os
import sys
import threading
import time

_POLL_SECONDS = 0.1


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def main(parent: str, workers: str, host: str, port: str, timeout: str) -> None:
    threading.Thread(target=_exit_with_parent, args=[int(parent)], daemon=True).start()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # XGBoost prints its workers' messages
    try:
        from xgboost.tracker import RabitTracker

        tracker = RabitTracker(
            n_workers=int(workers),
            host_ip=host,
            port=int(port),
            sortby="task",
            timeout=int(timeout),
        )
        tracker.start()
        print(json.dumps({"arguments": tracker.worker_args()}), file=answer, flush=True)
        tracker.wait_for()
    except Exception as error:
        print(json.dumps({"error": str(error).split("Stack trace")[0]}), file=answer, flush=True)
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)
