"""The commands that run each library's side of a benchmark."""

import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
LIBRARIES = ("parmod", "stable_baselines3", "sbx")


def command(peers, verb, library, threads, *rest):
    theirs = "peer_side.py" if library in (*LIBRARIES, "sb3_contrib") else "ceiling_side.py"
    program = [sys.executable, HERE / "our_side.py"] if library == "parmod" else [peers, HERE / theirs]
    return list(map(str, [*program, verb, library, threads, *rest]))


def seconds_to_run(argv, limit=None, **environment):
    """Infinite if it fails or is cut off, and then it shows any last evaluation."""
    began = time.perf_counter()
    try:
        done = subprocess.run(argv, capture_output=True, timeout=limit, check=False, env=os.environ | environment)
    except subprocess.TimeoutExpired as error:
        for steps, score in re.findall(rb"num_timesteps=(\d+), episode_reward=(\S+)", error.stdout or b"")[-1:]:
            print(f"  cut off after {limit:.0f} s, with a return of {float(score):,.0f} at {int(steps):,} steps")
        return math.inf
    if b"Traceback" in done.stderr or done.returncode not in (0, 1):
        raise RuntimeError(done.stderr.decode())
    return math.inf if done.returncode else time.perf_counter() - began
