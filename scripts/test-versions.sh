#!/bin/sh
# Run the tests that depend on a library's version against each older one that is supported.
# Arguments such as "pyspark==3.5.*" choose some; the default is all.
set -eu
cd "$(dirname "$0")/.."
VENV=${VENV:-.venv}
[ $# -gt 0 ] || set -- 'pyspark==3.5.*' 'pyspark==4.0.*' 'pyspark==4.1.*' 'pyspark==4.2.*' \
    'xgboost-cpu==2.1.*'

connect=tests/commands/test_connect.py

for requirement in "$@"; do
    case "$requirement" in
    # Before 4.1, prediction takes a pandas UDF, and Spark does not limit a batch's bytes.
    pyspark==3.5*) tests="tests/executor tests/estimators tests/distributed/test_preflight.py
        tests/distributed/test_predict_udf.py tests/distributed/test_large_rank.py" ;;
    pyspark==4.0*) tests="tests/executor tests/estimators/test_tables.py
        tests/estimators/test_direct_reads.py $connect" ;;
    pyspark*) tests="tests/executor $connect" ;;
    *) tests="tests/estimators tests/driver/test_tracker.py" ;;
    esac
    folder="$VENV/versions/$(echo "$requirement" | tr -cd 'a-z0-9.')"
    if [ ! -e "$folder/complete" ]; then
        "$VENV/bin/python" -m pip install --quiet --no-deps --upgrade --target "$folder" "$requirement"
        touch "$folder/complete"
    fi
    echo "== $requirement"
    # shellcheck disable=SC2086
    PYTHONPATH=$(realpath "$folder") "$VENV/bin/python" -m pytest -q -n 2 --dist loadfile \
        -m "not hardware" $tests
done
