#!/bin/sh
# Writes requirements.lock: the versions of all that the Dockerfile installs. It reads only the packages' metadata.
#
# A version that is already locked stays, if pyproject.toml still allows it. Arguments go to `uv pip compile`, so
# `--upgrade` takes the newest of everything. torch stays at the version that the Makefile installs for the tests.
set -eu
cd "$(dirname "$0")/.."

scratch="$(mktemp -d)"
trap 'rm -r "$scratch"' EXIT
cp requirements.lock "$scratch/resolved.txt"
printf '%s\n' uv setuptools "$(grep -o 'torch==[0-9.]*' Makefile)" > "$scratch/tools.txt"
for extra in $(sed -n 's/.*"\.\[\(.*\)\]".*/\1/p' Dockerfile | tr , ' '); do
    set -- "$@" --extra "$extra"
done
.venv/bin/uv pip compile --quiet --no-header --no-annotate --only-binary :all: --python-version 3.11 \
    --python-platform x86_64-manylinux_2_36 --output-file "$scratch/resolved.txt" "$@" pyproject.toml "$scratch/tools.txt"

{
    echo "# The versions that the images are built from. scripts/lock.sh writes this file."
    echo "# CUDA's libraries and Triton are left out, because each build of torch names its own."
    grep -Ev '^(nvidia-|cuda-|triton==)' "$scratch/resolved.txt"
} > requirements.lock
