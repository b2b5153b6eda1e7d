"""What vLLM's worker processes import, as their `worker_extension_cls`."""

import os

STORE = "_SPARK_GPU_BIND_VLLM_STORE"  # the path of a file that does not exist yet


class MeetsInAFile:
    """Given a loopback address, PyTorch's store would still listen on every interface."""

    @property
    def distributed_init_method(self) -> str:
        return self._meeting_place

    @distributed_init_method.setter
    def distributed_init_method(self, given: str) -> None:
        file = given.startswith("tcp://127.0.0.1:") and os.getenv(STORE)
        self._meeting_place = f"file://{file}" if file else given
