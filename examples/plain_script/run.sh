#!/bin/sh
# Needs: pip install openai
here=$(cd "$(dirname "$0")" && pwd)
exec forgeway run "$here/../sums.jsonl" --verify 'forgeway verify number' "$@" -- python "$here/agent.py" '{prompt}'
