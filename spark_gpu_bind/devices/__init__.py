"""The host's GPUs: the CUDA driver, the NVML inventory, and what an address means."""
