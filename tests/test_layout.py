"""The direction of imports, read from the source, so that lazy ones and those under TYPE_CHECKING count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import Trainer

import peft_tcl

ROOT = Path(peft_tcl.__file__).parent
# A place imports only itself and those after it. The empty name is the package's own `__init__`.
LAYERS = [
    *("__main__", "cli", "serving", "benchmark", "evaluation", "methods", "", "baselines", "assistant", "dialogue"),
    *("data", "training", "overlap", "generation", "routing", "formats", "chat", "tuners", "bank", "privacy"),
    *("kernels", "utils", "_compat"),
]


def imports(root, walk=ast.walk, outside=()):
    """Each module's name, without the package's, and what it imports of the package and of those `outside`."""
    files = {path: path.relative_to(root).with_suffix("").parts for path in root.rglob("*.py")}
    names = {path: ".".join(part for part in parts if part != "__init__") for path, parts in files.items()}
    graph = {name: set() for name in names.values()}
    for path, name in names.items():
        for node in walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                start = [root.name, *files[path]][: -node.level] if node.level else []
                targets = [[*start, *filter(None, (node.module or "").split(".")), each.name] for each in node.names]
            else:
                targets = [each.name.split(".") for each in node.names] if isinstance(node, ast.Import) else []
            for package, *parts in targets:
                if package == root.name:
                    graph[name].add(".".join(parts if ".".join(parts) in graph else parts[:-1]))
                elif package in outside:
                    graph[name].add(package)
    return graph


def run_on_import(node):
    """Like `ast.walk`, without functions and what is under TYPE_CHECKING."""
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    if not (is_for_types or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from run_on_import(child)


def loaded_by(module, graph):
    """All that importing it loads, each with the chain that leads there. A module loads its package first."""
    chains = {module: [module]}
    waiting = [module]
    for name in waiting:
        for other in sorted({*graph.get(name, ()), name.rpartition(".")[0]} - chains.keys()):
            chains[other] = [*chains[name], other]
            waiting.append(other)
    return chains


def upward(graph):
    def rank(module):
        return LAYERS.index(module.partition(".")[0])

    return [(name, other) for name, others in graph.items() for other in others if rank(other) < rank(name)]


def test_imports_point_down_and_never_in_a_circle():
    graph = imports(ROOT)
    assert {other for others in graph.values() for other in others} <= set(graph), "a missing module is imported"
    assert upward(graph) == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_commands_and_the_server_start_without_the_trainer():
    graph = imports(ROOT, run_on_import, outside=["datasets"])
    for module in ("__main__", "serving.app", "evaluation"):
        chains = loaded_by(module, graph)
        assert [chains[name] for name in ("training", "datasets") if name in chains] == []
    assert "training" not in loaded_by("data.sources", graph)
    assert {"training.trainer", "datasets"} <= loaded_by("training.batches", graph).keys()


def test_a_hidden_import_is_seen(tmp_path):
    (tmp_path / "bank").mkdir()
    (tmp_path / "bank" / "rows.py").write_text("if TYPE_CHECKING:\n    from ..cli import main\n")
    (tmp_path / "cli.py").write_text("def main():\n    from .bank import rows\n")
    assert upward(imports(tmp_path)) == [("bank.rows", "cli")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(tmp_path)).prepare()


def test_the_trainer_is_one_class_and_says_why_it_overrides_a_private_method():
    trainer = peft_tcl.ContinualTrainer
    private = [name for name in vars(trainer) if name[0] == "_" != name[1] and hasattr(Trainer, name)]
    assert trainer.__bases__ == (Trainer,)
    assert private and all(getattr(trainer, name).__doc__.startswith("Reason: ") for name in private)


@pytest.mark.parametrize(("call", "home"), [("os.replace(", "utils/files.py"), ("FileLock(", "utils/locks.py")])
def test_there_is_one_atomic_write_and_one_lock(call, home):
    assert [path for path in ROOT.rglob("*.py") if call.encode() in path.read_bytes()] == [ROOT / home]


@pytest.mark.slow
def test_inference_imports_no_training():
    script = """
import sys, peft_tcl
assert not {"datasets", "evaluate", "peft_tcl.training", "peft_tcl.kernels.triton_loss"} & set(sys.modules)
import peft_tcl.cli.app, peft_tcl.serving.app
for command in ("calibrate", "evaluate", "serve", "generate", "info"):
    peft_tcl.cli.app.build_parsers(command)
assert not {"datasets", "transformers.trainer", "peft_tcl.training"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
