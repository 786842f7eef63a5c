import os
import sys

import pytest

from parmod.system import imports
from tests.support.jobs import parmod_process


@pytest.mark.slow
def test_tensorflows_log_does_not_bury_a_message():
    env = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}  # or it prints a notice that no log level hides
    done = parmod_process("train", "ppo", "CartPole-v1", "--set", "lr=-1", env=env)
    assert (done.returncode, done.stderr) == (2, "error: lr must be above 0, not -1.0.\n")


def test_a_deferred_library_is_imported_when_it_is_used(monkeypatch, tmp_path):
    (tmp_path / "charts").mkdir()
    (tmp_path / "charts/__init__.py").touch()
    (tmp_path / "charts/lines.py").write_text("def draw():\n    return 'drawn'\n")
    code = "import charts.lines as first\nfrom charts import lines as second\ntry:\n    import absent_one\n"
    (tmp_path / "gallery.py").write_text(code + "except ImportError:\n    absent_one = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_RARELY_USED_BY_KERAS", ["charts", "charts.lines", "absent_one"])
    monkeypatch.delitem(sys.modules, "tensorflow")
    gallery = imports.import_quickly("gallery")
    assert gallery.absent_one is None and not {"charts", "charts.lines"} & sys.modules.keys()
    assert gallery.first.draw() == "drawn" and gallery.second.draw is sys.modules["charts.lines"].draw
