#!/bin/sh
# Repeat the tests that depend on a library's version: those marked `versions` on each older Spark,
# and those marked `xgboost_versions` on the oldest and the newest XGBoost.
# Arguments such as "pyspark==3.5.*" choose some. With --install-only first, no test runs.
# THOROUGH=1 runs every marked test on every version.
set -eu
cd "$(dirname "$0")/.."
usual_venv=${VENV:-.venv}
install_only=
[ "${1:-}" != --install-only ] || { install_only=1 && shift; }
# The newest XGBoost is published only as the GPU build, which also runs on CPUs.
newest='xgboost>=3.5'
for_rapids='pyspark==4.2.0' # its jar names each Spark that it fits
[ $# -gt 0 ] || set -- 'pyspark==3.5.*' 'pyspark==4.0.*' 'pyspark==4.1.*' 'pyspark==4.2.*' \
    "$for_rapids" 'xgboost-cpu==2.1.*' "$newest"

failed=
for requirement in "$@"; do
    export VENV="$usual_venv"
    if [ "$requirement" = "$newest" ] &&
        "$VENV/bin/python" -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then
        VENV=.venv-3.12
        python=$(scripts/find-python.sh 3.12)
        PYTHON=$python scripts/environment.sh dev
    fi
    folder="$VENV/versions/$(echo "$requirement" | tr -cd 'a-z0-9.')"
    mkdir -p "$folder"
    (
        flock 9
        [ -e "$folder/complete" ] || scripts/install.sh --no-deps --target "$folder" "$requirement"
        touch "$folder/complete"
    ) 9>"$folder.lock"
    [ -z "$install_only" ] || continue

    case "$requirement" in
    pyspark*) marker=versions ;;
    *) marker=xgboost_versions ;;
    esac
    left_out='hardware or cluster or torch' files=tests chosen=
    case "${THOROUGH:+every test of }$requirement" in
    "$for_rapids")
        left_out="$left_out or thorough" files=tests/data/test_columnar_engines.py
        ;;
    pyspark==4.*) # between the oldest and the newest: the hook's protocol, and that our Java fits
        files=tests/executor/test_hook.py
        case "$requirement" in pyspark==4.1.*) # the newest that Comet fits
            files="$files tests/data/test_columnar_engines.py" chosen='not (columnar and thorough)'
            ;;
        esac
        ;;
    pyspark*) # without the files that start a cluster for a test or two
        left_out="$left_out or thorough"
        for name in executor/test_failed_gpus inference/test_bad_rows inference/test_model_life \
            inference/test_predict_udf gang/test_restarts; do
            files="$files --ignore tests/$name.py"
        done
        ;;
    xgboost*) left_out="$left_out or thorough" ;;
    esac
    echo "== $requirement"
    path=$(realpath "$folder")
    if [ ! -f "$files" ]; then # for one file, the archive costs more than it saves
        PYTHONPATH=$path "$VENV/bin/python" scripts/share-classes.py || failed="$failed $requirement"
    fi
    PYTHONPATH=$path "$VENV/bin/python" -m pytest -q $files -m "$marker and not ($left_out)" \
        -k "$chosen" -n "${WORKERS:-2}" --dist loadfile --no-loadscope-reorder ||
        failed="$failed $requirement"
done
[ -z "$failed" ] || { echo "Failed on:$failed" >&2 && exit 1; }
