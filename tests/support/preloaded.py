"""What the tests' fork server imports, so that its children need not. Nothing here may start TensorFlow."""

import gc

gc.disable()

import onnxruntime  # noqa: E402, F401
import tf2onnx  # noqa: E402, F401

import parmod.agents  # noqa: E402
import parmod.cli.train  # noqa: E402
import parmod.runtime.loop.trainer  # noqa: E402, F401
import tests.support.jobs  # noqa: E402, F401

gc.freeze()  # or a child's first collection would copy all of the server's memory
gc.enable()
