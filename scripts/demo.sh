#!/usr/bin/env bash
# Set up, then run the demo. Arguments go to `peft-tcl demo`.
set -euo pipefail
root="$(dirname "$0")/.."
bash "$root/scripts/setup.sh"
exec "$root/.venv/bin/peft-tcl" demo "$@"
