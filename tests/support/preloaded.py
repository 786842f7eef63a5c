"""What the tests' fork server imports, so that its children need not. Nothing here may start TensorFlow."""

import gc
import importlib

from parmod.system import fast_import

_PARMOD = ("agents", "job", "cli.main", "cli.train", "runtime.loop.trainer", "runtime.loop.init_from")

fast_import.allow_lazy_modules()
with fast_import.gc_paused():
    for name in [*(f"parmod.{name}" for name in _PARMOD), "tf2onnx", "onnxruntime", "tests.support.jobs", "psutil"]:
        importlib.import_module(name)
gc.freeze()  # or a child's first collection would copy all of the server's memory
