#!/usr/bin/env bash
# Make .venv with the tested versions, unless it is up to date. Set PYTHON to choose the interpreter (3.11 or later).
set -euo pipefail
cd "$(dirname "$0")/.."
if ! cat pyproject.toml constraints.txt | cmp -s - .venv/installed-from; then
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --constraint constraints.txt --editable ".[dev]" >&2
  cat pyproject.toml constraints.txt > .venv/installed-from
fi
