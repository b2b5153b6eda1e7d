#!/bin/sh
# Make the virtual environment, with the given extras and the one that fits this machine's driver.
set -eu
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
VENV=${VENV:-.venv}

# Install a missing program if we may; otherwise stop with the command that does.
provide() {
    if command -v apt-get >/dev/null; then
        install="apt-get update && apt-get install -y $2"
    elif command -v dnf >/dev/null; then
        install="dnf install -y $3"
    else
        echo "$1 is missing. Install it with your package manager (on Debian: $2)." >&2
        exit 1
    fi
    if [ "$(id -u)" != 0 ]; then
        echo "$1 is missing. Run this, then try again:  sudo sh -c '$install'" >&2
        exit 1
    fi
    DEBIAN_FRONTEND=noninteractive sh -c "$install"
}

java_major() {
    "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.*version "\([0-9]*\).*/\1/p'
}

extra_for_driver() {
    "$PYTHON" -c '
from spark_gpu_bind.devices import libcuda
try:
    major = libcuda.driver_version() // 1000
except RuntimeError:
    major = 0
print(f"cu{min(major, 13)}" if major >= 12 else "cpu")'
}

if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Python 3.11 or newer is needed. Name one, as in: make demo PYTHON=python3.12" >&2
    exit 1
fi
"$PYTHON" -c 'import ensurepip' 2>/dev/null || provide "Python's venv" python3-venv python3
[ "$(java_major)" -ge 17 ] 2>/dev/null ||
    provide "Java 17 or newer" default-jre-headless java-17-openjdk-headless
command -v "${CC:-cc}" >/dev/null || provide "A C compiler" "gcc libc6-dev" gcc

EXTRA=${EXTRA:-$(extra_for_driver)}
case $1,$EXTRA in *dev-torch,cu*) EXTRA=$EXTRA,images-$EXTRA ;; esac # for the hardware tests
mkdir -p "$VENV"
exec 9>"$VENV/installing" # CI prepares environments in the background
flock 9
stamp="$VENV/installed-$1,$EXTRA"
if cmp -s pyproject.toml "$stamp"; then
    exit 0
fi
echo "Installing spark-gpu-bind[$1,$EXTRA] in $VENV"
[ -x "$VENV/bin/python" ] || "$PYTHON" -m venv "$VENV"
VENV=$VENV scripts/install.sh --editable ".[$1,$EXTRA]"
cp pyproject.toml "$stamp"
