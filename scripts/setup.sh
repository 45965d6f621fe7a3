#!/bin/sh
# Usage: scripts/setup.sh PYTHON VENV
# Installs the project, editable, with its test tools. An existing environment is kept and added to.
set -eu
python=$1
venv=$2
torch=torch==2.13.0
cpu_index=${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}

pip() {
    "$venv/bin/python" -m pip --disable-pip-version-check "$@"
}

[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"

# On Linux, PyPI's torch brings several gigabytes of CUDA libraries.
if ! nvidia-smi -L >/dev/null 2>&1 && ! pip show --quiet torch 2>/dev/null; then
    echo "No NVIDIA GPU found: installing a CPU build of torch."
    if ! pip install --no-deps --retries 0 --timeout 10 --index-url "$cpu_index" "$torch" 2>/dev/null; then
        echo "$cpu_index did not provide $torch: taking it from pip's usual sources."
        pip install "$torch"
    fi
fi

pip install --editable ".[dev]"
