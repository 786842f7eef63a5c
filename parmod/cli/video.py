"""Records evaluation episodes, with no display."""

import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from parmod.system.files import atomic_path
from parmod.utils.errors import UsageError, import_extra

_MAX_GIF_FRAMES = 2_000  # a GIF is built in memory


def prepare_rendering(path: Path) -> None:
    """Choose headless renderers. Call it before any env is built, since MuJoCo picks one when it is imported."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"--video must end in .mp4 or .gif, not {path.name!r}.")
    for package in ("imageio", "imageio_ffmpeg"):
        import_extra(package, "video", "--video")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        for library, backend in (("OSMesa", "osmesa"), ("EGL", "egl")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", backend)


@contextmanager
def recording(path: Path) -> Iterator[Callable[[Any], None]]:
    """Yields the function that takes one frame of an env."""
    imageio, is_gif = import_extra("imageio.v2", "video", "--video"), path.suffix.lower() == ".gif"
    with atomic_path(path) as temporary, ExitStack() as closing:
        writers: list[Any] = []
        frames = 0

        def record(env: Any) -> None:
            nonlocal frames
            frame = _render(env)
            if not writers:
                fps = env.metadata.get("render_fps") or 30
                options = (
                    {"duration": max(1000 / fps, 20), "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 2}
                )
                writers.append(closing.enter_context(imageio.get_writer(temporary, **options)))
            frames += 1
            if not (is_gif and frames > _MAX_GIF_FRAMES):
                writers[0].append_data(frame)

        yield record


def _render(env: Any) -> np.ndarray:
    try:
        frame = env.render()
    except Exception as error:  # OpenGL's bindings raise many kinds
        advice = "Classic control needs the video extra, and MuJoCo needs OSMesa or EGL (Debian: libosmesa6)."
        raise UsageError(f"The env cannot render: {error!r}. {advice}") from error
    if not isinstance(frame, np.ndarray):
        raise UsageError(f'With render_mode="rgb_array", render() must return an image, not {type(frame).__name__}.')
    if frame.dtype == np.uint8:
        return frame
    white = 1 if frame.dtype.kind in "fb" and frame.max() <= 1 else 255  # MinAtar draws with floats up to 1
    return np.rint(np.clip(frame / white, 0, 1) * 255).astype(np.uint8)
