#!/bin/sh
# Builds .venv-environments, from which `make test-environments` runs Harbor and verifiers. Running it again is free.
#
# The two cannot be installed together, so each gets an environment with the launcher and no torch, as a user's would.
set -eu

root="$(cd "$(dirname "$0")/.." && pwd)"
folder="$root/.venv-environments"
uv="$root/.venv/bin/uv"
export UV_PYTHON_DOWNLOADS=never
cd "$root"

stamp="$(cat scripts/install-environments.sh pyproject.toml | cksum)"
if [ -f "$folder/installed-by" ] && [ "$(cat "$folder/installed-by")" = "$stamp" ]; then
    exit 0
fi

echo "Installing Harbor and verifiers into $folder (700 MB)"
rm -rf "$folder"
if ! python312="$("$uv" python find --system --no-project '>=3.12' 2>/dev/null)"; then
    micromamba create --yes --quiet --prefix "$folder/python" --channel conda-forge python=3.12
    python312="$folder/python/bin/python"
fi

install() {
    "$uv" venv --quiet --python "$1" "$folder/$2"
    "$uv" pip install --quiet --python "$folder/$2" --editable ".[$2]" "$2==$3"
}
install "$python312" harbor 0.26.0
install "$root/.venv/bin/python" verifiers 0.4.0

without_network() {
    .venv/bin/python -c '
import os, sys
from tests.support.network import in_namespace
os.execvp("unshare", in_namespace(*sys.argv[1:]))' "$@"
}

# A harness of verifiers is a script that installs its own packages when it first runs, and the tests have no network.
# So the script is written out here, where the library will look for it, and then locked and installed.
export HOME="$folder/verifiers/home"
scripts="$HOME/.cache/verifiers/runtimes/scripts"
mkdir -p "$scripts"
if ! without_network true; then
    echo "warning: no network namespace can be made, so verifiers' harness is not installed"
    exit 0
fi
without_network "$folder/verifiers/bin/python" -c '
import sys
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
sys.stdout.buffer.write(CHAT_PROGRAM_SOURCE.encode())' > "$scripts/harness"
harness="$scripts/$(sha256sum < "$scripts/harness" | cut -d ' ' -f 1).py"
mv "$scripts/harness" "$harness"
"$folder/verifiers/bin/uv" lock --quiet --no-config --script "$harness"
"$folder/verifiers/bin/uv" sync --quiet --no-config --script "$harness"

echo "$stamp" > "$folder/installed-by"
