"""What the tests' fork server imports, so that its children need not. Nothing here may start TensorFlow."""

import gc

from parmod.system.imports import import_quickly

for name in ("parmod.agents", "parmod.cli.train", "parmod.runtime.loop.trainer", "tf2onnx", "onnxruntime"):
    import_quickly(name)
import_quickly("tests.support.jobs")
gc.freeze()  # or a child's first collection would copy all of the server's memory
