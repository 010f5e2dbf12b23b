#!/bin/sh
# Needs the Codex CLI, pytest, and a model with a context of 32,000 tokens or more.
here=$(cd "$(dirname "$0")" && pwd)
export REPO="$here/repo"
exec forgeway run "$here/tasks.jsonl" --scaffold codex --timeout 600 \
    --setup 'cp -R "$REPO/." .' \
    --verify 'forgeway verify tests -- python -m pytest -q --junitxml={report}' \
    "$@" -- codex exec --skip-git-repo-check --sandbox "${SANDBOX:-workspace-write}" '{prompt}'
