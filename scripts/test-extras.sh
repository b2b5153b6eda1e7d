#!/bin/sh
# Check that each extra resolves on each supported Python. Installs nothing.
set -eu
cd "$(dirname "$0")/.."
VENV=${VENV:-.venv}
# With some indexes uv unpacks PySpark anew for each resolution, and would keep all 5 GB.
UV_CACHE_DIR=$(mktemp -d)
export UV_CACHE_DIR
trap 'rm -rf "$UV_CACHE_DIR"' EXIT
for python in 3.11 3.12; do
    for extras in cpu,torch,transformers,mlflow cu12,images-cu12 cu13,images-cu13 vllm; do
        "$VENV/bin/uv" pip compile --quiet --system-certs --python "$VENV/bin/python" \
            --python-version "$python" --extra "$extras" pyproject.toml >/dev/null
        echo "Resolved on Python $python: $extras"
    done
done
