"""Holding one process to its GPUs."""
