#!/bin/sh
# Pins the image's dependencies, at the versions in .venv where it has them. Needs uv.
set -eu
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Without its +cpu, torch is PyPI's CUDA build, which brings NVIDIA's libraries and Triton.
.venv/bin/python -m pip list --format freeze --exclude-editable | sed 's/+cpu$//' >"$work/tested.txt"
echo setuptools | uv pip compile --quiet --no-header --no-annotate pyproject.toml - \
    --extra constraints --extra math --extra parquet --extra schema --extra vision --constraint "$work/tested.txt" \
    --python-version 3.11 --python-platform x86_64-manylinux_2_36 >"$work/all.txt"

cuda='^(nvidia-|cuda-|triton==)'
{ echo "# Written by scripts/lock-image.sh."; grep -Ev "$cuda" "$work/all.txt"; } >deploy/requirements/common.txt
{ echo "# Written by scripts/lock-image.sh."; grep -E "$cuda" "$work/all.txt"; } >deploy/requirements/cuda.txt
