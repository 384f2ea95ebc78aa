#!/usr/bin/env python3
"""Run the core tests on the oldest and the newest libraries that pyproject.toml allows.

    scripts/versions.py
    scripts/versions.py oldest --pin torch==2.11.0 -- tests/training

Each set gets an environment of its own, with the package installed from its wheel.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETS = ("oldest", "newest")
EXTRAS = ("gguf", "serve")
FOR_TESTS = ("bitsandbytes", "openai", "pytest")
# Under tests/. Between them they use each library, and they take about four minutes on one core.
CORE = (
    "training/test_sharding.py",
    "training/test_sharing.py",
    "training/test_steps.py",
    "training/test_resuming.py::test_a_script_of_single_tasks_and_updates_resumes",
    "tuners/test_saving.py",
    "released/test_chat_bank.py",
    "tuners/test_lora_tasks.py::test_a_stock_lora_comes_in_and_goes_out_with_its_logits",
    "models/test_stacks.py::test_lora_tasks_on_a_4_bit_base",
    "routing/test_scoring.py",
    "cli/test_logs.py",
    "cli/test_options.py::test_stock_options_reach_the_trainer",
    "serving/test_endpoint.py",
    "hub/test_hub.py",
    "released/test_runs.py::test_a_bank_loads_and_answers",
    "data/test_containers.py",
    "data/test_layouts.py",
    "dialogue/test_scoring.py",
    "dialogue/test_download.py",
)


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower().replace("_", "-")


def requirements(which: str, pins: list[str]) -> dict[str, str]:
    """By name. The oldest set has each library at exactly its lower bound, so a bound that conflicts fails here."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    ranges = [*project["dependencies"], *(each for extra in EXTRAS for each in project["optional-dependencies"][extra])]
    if which == "oldest":
        ranges = [each.partition(",")[0].replace(">=", "==") for each in ranges]
    return {name_of(each): each for each in (*ranges, *pins)}


def install(folder: Path, wanted: dict[str, str]) -> Path:
    """Bring the environment in `folder` to the wanted versions, print them, and return its Python."""
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
    uv, package = [python, "-m", "uv", "pip"], f"{ROOT}[{','.join(EXTRAS)}]"
    options = ["--quiet", "--upgrade", "--reinstall-package", "peft-tcl", "--python", python]
    shutil.rmtree(ROOT / "build", ignore_errors=True)  # from which setuptools would pack modules that are gone
    subprocess.run([*uv, "install", *options, package, *wanted.values(), *FOR_TESTS], check=True)
    subprocess.run([*uv, "install", *options[:2], "--python", python, "--no-deps", "trl"], check=True)  # its templates
    frozen = subprocess.check_output([*uv, "freeze", "--quiet", "--python", python], text=True)
    print(*(line for line in frozen.splitlines() if name_of(line) in wanted), flush=True)
    return python


def main() -> int:
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    ours, tests = sys.argv[1:end], sys.argv[end + 1 :]  # what follows -- goes to pytest, in place of the core tests
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", nargs="?", choices=SETS, help="only this one")
    parser.add_argument("--pin", action="append", default=[], metavar="NAME==VERSION", help="use this version instead")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv" / "versions", help="where the environments go")
    args, failed = parser.parse_args(ours), []
    core = [f"tests/{each}" for each in CORE]
    for which in [args.set] if args.set else SETS:
        print(f"The {which} set:", flush=True)
        try:
            python = install(args.folder.resolve() / which, requirements(which, args.pin))
            # -I keeps the checkout off the path, so that the tests import the installed package.
            subprocess.run([python, "-I", "-m", "pytest", "-q", *(tests or core)], cwd=ROOT, check=True)
        except subprocess.CalledProcessError as error:
            failed.append(f"{which} (status {error.returncode})")
    print(f"Failed: {', '.join(failed)}." if failed else "Passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
