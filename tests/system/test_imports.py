"""What importing parmod, and then the libraries that it needs, does to a process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from parmod.system import fast_import

TENSORFLOW_DEFAULTS = {
    "KERAS_BACKEND": "tensorflow",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
RAY_DEFAULTS = {"RAY_USAGE_STATS_ENABLED": "0"}

# An import of TensorFlow or Ray ends there, and tells in what state the library would have found the process.
INTERCEPT = """
import importlib, json, os, sys, types

class Reached(BaseException):
    pass

class Interceptor:
    def find_spec(self, name, path=None, target=None):
        if name in ("tensorflow", "keras", "onnxruntime", "tf2onnx", "ray"):
            has_stand_ins = any(type(module).__name__ == "_LazyModule" for module in sys.modules.values())
            raise Reached({"library": name, "environment": dict(os.environ), "has_stand_ins": has_stand_ins})

def first_library(code):
    environment = dict(os.environ)
    try:
        exec(code)
    except Reached as reached:
        return reached.args[0]
    finally:
        os.environ.clear()
        os.environ.update(environment)

sys.meta_path.insert(0, Interceptor())
print(json.dumps({code: first_library(code) for code in sys.argv[1:]}))
"""


def python(code, *argv, **variables):
    """Runs it without the defaults that this process has, and returns the JSON that it prints."""
    env = {name: value for name, value in os.environ.items() if name not in TENSORFLOW_DEFAULTS | RAY_DEFAULTS}
    command = [sys.executable, "-c", code, *argv]
    return json.loads(subprocess.run(command, env=env | variables, stdout=subprocess.PIPE, check=True).stdout)


def test_importing_parmod_changes_nothing_about_the_interpreter():
    code = """
import atexit, gc, json, linecache, logging, os, random, signal, sys, threading, warnings

def interpreter():
    loggers = [logging.root, logging.getLogger("parmod")]
    return {
        "environment": dict(os.environ),
        "exit handlers": atexit._ncallbacks(),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)),
        "import system": (list(sys.meta_path), list(sys.path_hooks), list(sys.path)),
        "logging": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, warnings.showwarning, linecache.updatecache),
        "warnings": list(warnings.filters),
        "threads": threading.enumerate(),
        "random": random.getstate(),
    }

before, modules = interpreter(), set(sys.modules)
import parmod
changed = [name for name, value in interpreter().items() if value != before[name]]
new = {name: module for name, module in sys.modules.items() if name not in modules}
stand_ins = [name for name, module in new.items() if type(module) is not type(sys) or not module.__spec__]
packages = sorted({name.partition(".")[0] for name in new} - sys.stdlib_module_names)
print(json.dumps([changed, [name for name in stand_ins if not name.startswith("typing.")], packages]))
"""
    assert python(code) == [[], [], ["parmod"]]


def test_every_public_way_to_tensorflow_sets_its_defaults_first_and_leaves_sys_modules_alone():
    import parmod

    ways = [f"import parmod; parmod.{name}" for name in parmod.__all__]
    ways += [f"import parmod.{name}" for name in ("agents", "modules.networks", "buffers", "stores", "testing")]
    ways += ["import parmod; parmod.lookup('module', 'sac')", "import parmod; parmod.lookup('model', 'auto')"]
    found = {way: state for way, state in python(INTERCEPT, *ways).items() if state}
    assert {"import parmod; parmod.fast", "import parmod.agents", ways[-1]} <= found.keys()
    for way, state in found.items():
        assert state["library"] == "tensorflow" and not state["has_stand_ins"], way
        assert TENSORFLOW_DEFAULTS.items() <= state["environment"].items(), way


def test_ray_reports_no_usage_and_the_users_variables_win():
    ways = "import parmod; parmod.register_trainable('name', print)", "import parmod.agents"
    ray, tensorflow = python(INTERCEPT, *ways, TF_CPP_MIN_LOG_LEVEL="0").values()
    assert ray["library"] == "ray" and RAY_DEFAULTS.items() <= ray["environment"].items()
    assert tensorflow["environment"]["TF_CPP_MIN_LOG_LEVEL"] == "0"


def test_the_command_defers_libraries_and_sets_the_defaults_before_a_users_file():
    Path("mine.py").write_text("import tensorflow")
    ways = [
        f"from parmod.cli.main import main; main({argv})" for argv in (["list", "ppo"], ["list", "--import", "mine"])
    ]
    by_parmod, by_user = python(INTERCEPT, *ways).values()
    assert by_parmod["has_stand_ins"] and TENSORFLOW_DEFAULTS.items() <= by_user["environment"].items()


def test_a_deferred_library_is_imported_when_it_is_used(monkeypatch, tmp_path):
    (tmp_path / "charts").mkdir()
    (tmp_path / "charts/__init__.py").touch()
    (tmp_path / "charts/lines.py").write_text("def draw():\n    return 'drawn'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fast_import, "_deferred", ["charts", "charts.lines", "absent_one"])
    with fast_import.lazy_modules():
        import charts.lines as first
        from charts import lines as second

        with pytest.raises(ImportError):
            import absent_one  # noqa: F401
    assert not {"charts", "charts.lines"} & sys.modules.keys()
    assert first.draw() == "drawn" and second.draw is sys.modules["charts.lines"].draw
