#!/usr/bin/env bash
# Set up, then run the tests on all cores. Arguments go to pytest: `-m slow` runs the slow ones instead.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
exec .venv/bin/python -m pytest -n auto --maxprocesses 8 --dist loadfile -m "not slow" "$@"
