"""The spark-gpu-bind and spark-gpu-bind-python commands."""
