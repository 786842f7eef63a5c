"""A built-in agent's file, copied into a user's folder, is an agent like any other."""

import ast
import importlib
import inspect
import shutil

import pytest

import parmod as pm
from tests.support.trained import JOBS


@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_the_file_uses_only_public_names(name):
    tree = ast.parse(inspect.getsource(inspect.getmodule(pm.lookup("module", name))))
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("parmod"):
            used |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("pm", "presets"):
            used.add(({"pm": "parmod", "presets": "parmod.agents.presets"}[node.value.id], node.attr))
    used.remove(("parmod.agents", "presets"))  # a public module
    assert len(used) > 10
    assert not {(module, used) for module, used in used if used not in importlib.import_module(module).__all__}

    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    assert {node.attr for node in attributes} <= defined


@pytest.mark.parametrize(
    "variant",
    ["sac", "discrete sac", pytest.param("sac with memory", marks=pytest.mark.without_xla), "ppo", "ppo with memory"],
)
def test_a_copy_trains_to_the_built_ins_digest(variant, tmp_path, monkeypatch):
    original = pm.lookup("module", "sac" if "sac" in variant else "ppo")
    name = "my_" + variant.replace(" ", "_")
    shutil.copy(inspect.getsourcefile(original), tmp_path / f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    copy = getattr(importlib.import_module(name), original.__name__)
    job = JOBS[variant]()
    job.modules["agent"] = pm.module(copy)
    assert not issubclass(copy, original) and job.run("job").digest == JOBS[variant]().run("original").digest
