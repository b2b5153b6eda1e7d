#!/bin/sh
# Run a short suite on Python 3.11, with the lowest version of each library that pyproject.toml
# allows. Also start a gang on the PyTorch versions whose store or NCCL start-up differs.
# With --install-only first, no test runs. THOROUGH=1 runs more tests, on more versions of PyTorch.
set -eu
cd "$(dirname "$0")/.."
oldest_torch=$(sed -n 's/^torch = \["torch>=\([0-9.]*\)"\]/\1.0/p' pyproject.toml)
later_torches="2.7.0 ${THOROUGH:+2.3.1 2.5.1 2.8.0}"

# conda-forge's PyTorch has a CPU build of every version, at a third of the size of PyPI's.
prepare() {
    VENV=.venv-lowest/torch-$1
    export VENV
    mkdir -p .venv-lowest
    (
        flock 9
        cmp -s pyproject.toml "$VENV/installed" && exit
        programs=$(PYTHONPATH=tests "${PYTHON:-python3}" -c "
from clusters.downloads import conda_programs
print(conda_programs('python=3.11', 'pytorch-cpu=$1'))")
        "$programs/python" -m venv --clear --system-site-packages "$VENV"
        scripts/install.sh --resolution lowest-direct --editable '.[cpu,demo,images,mlflow]'
        "$VENV/bin/uv" pip freeze --quiet --exclude-editable --python "$VENV" >"$VENV/lowest.txt"
        scripts/install.sh --constraint "$VENV/lowest.txt" \
            flask flask-cors hypothesis 'moto[s3]' pytest pytest-timeout
        cp pyproject.toml "$VENV/installed"
    ) 9>"$VENV.lock"
}

for torch in "$oldest_torch" $later_torches; do prepare "$torch"; done
[ "${1:-}" != --install-only ] || exit 0

failed=
for torch in $later_torches "$oldest_torch"; do
    python=.venv-lowest/torch-$torch/bin/python
    echo "== The lowest versions, with PyTorch $torch"
    if [ "$torch" != "$oldest_torch" ]; then
        set -- tests/gang/test_torch.py -m torch -k ddp
    elif [ -n "${THOROUGH:-}" ]; then
        set -- -m '(lowest or versions or xgboost_versions) and not (hardware or cluster)'
    else
        set -- -m 'lowest and not (hardware or cluster or thorough)'
    fi
    [ "$torch" != "$oldest_torch" ] || "$python" scripts/share-classes.py # too costly for one test
    # PyArrow would load the system's C++ library, which can be too old for conda-forge's builds.
    library=$("$python" -c 'import sys; print(sys.base_prefix)')/lib/libstdc++.so.6
    LD_PRELOAD=$library "$python" -m pytest -q "$@" || failed="$failed $torch"
done
[ -z "$failed" ] || { echo "Failed with PyTorch:$failed" >&2 && exit 1; }
