"""Runs deploy/requeue.sbatch on a SLURM of its own, on loopback. Needs root, slurm-wlm and munge, and four minutes.

python -m benchmarks.slurm

SLURM resolves nothing where 127.0.0.1 is the only address. There, first run `ip addr add 127.0.0.2/8 dev lo`.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).absolute().parent.parent / "deploy" / "requeue.sbatch"
STEPS, PAUSE = 2400, 0.05  # two minutes of sleep, so more than two time limits of one
JOB = f"""
import os, time, gymnasium, parmod as pm
def slowly(reward):
    time.sleep({PAUSE} if "SLURM_JOB_ID" in os.environ else 0)
    return reward
def env():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), slowly)
agent = pm.module("ppo", batch_size=20, epochs=1)
pm.Job(env, dict(agent=agent), steps={STEPS}, envs_per_worker=1, rollout_steps=20, log_every=20, eval_every=0).main()
"""
CONFIG = """
ClusterName=parmod SlurmctldHost={host}(127.0.0.1) SlurmctldPort={ports[0]} SlurmdPort={ports[1]} SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool MailProg=/bin/true MpiDefault=none
SlurmctldPidFile={folder}/slurmctld.pid SlurmdPidFile={folder}/slurmd.pid SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc TaskPlugin=task/none SelectType=select/cons_tres SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2 MinJobAge=3600
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.5)


@contextlib.contextmanager
def cluster(folder):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports, host = (one.getsockname()[1], other.getsockname()[1]), socket.gethostname().partition(".")[0]
    lines = CONFIG.format(folder=folder, host=host, ports=ports).split()
    lines += [f"NodeName={host} NodeAddr=127.0.0.1 CPUs=8", "PartitionName=all Nodes=ALL Default=YES", ""]
    (folder / "slurm.conf").write_text("\n".join(lines))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2's would make a cgroup even when unused
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    run("mungekey", f"--keyfile={folder}/munge.key")
    folder.chmod(0o755)  # munged insists that its socket can be reached
    munged = ["munged", "-F", f"--socket={folder}/munge.socket"]
    munged += [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
            wait_for((folder / "munge.socket").exists, 10)
        wait_for(lambda: run("sinfo", "-h", "-o%T") == "idle", 30)
        stack.callback(wait_for, lambda: not run("squeue", "-h"), 60)
        stack.callback(run, "scancel", "--partition=all")  # jobs would outlive the daemons
        yield


def submit(name, *options, flags=()):
    command = [sys.executable, "job.py", "train", "--threads", "1", "--jobdir", name, *flags]
    return run("sbatch", "--parsable", f"--output={name}.out", *options, SCRIPT, *command)


def interrupt(name, *command):
    job, metrics = submit(name), Path(name, "metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") >= 5)
    run(*command, job)
    return job


def outcome(job):
    wait_for(lambda: not run("squeue", "-h", "-j", job))
    fields = dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", job)))
    return fields["JobState"], int(fields["ExitCode"].partition(":")[0]), int(fields["Restarts"])


def inspect(name):
    return json.loads(run(sys.executable, "-m", "parmod", "inspect", name, "--json"))


def main():
    Path("job.py").write_text(JOB)
    run(sys.executable, "job.py", "train", "--threads", "1", "--jobdir", "unbroken", "--quiet")
    digest = inspect("unbroken")["digest"]
    with ThreadPoolExecutor() as pool:
        requeued = pool.submit(interrupt, "requeued", "scontrol", "requeue")
        cancelled = pool.submit(interrupt, "cancelled", "scancel")
    jobs = {"requeued": requeued.result(), "cancelled": cancelled.result()}
    jobs["warned"] = submit("warned", "--time=1", "--signal=B:USR1@5")
    jobs["unwarned"] = submit("unwarned", "--time=1", "--signal=B:CONT@5")  # so it meets the hard limit
    jobs["failing"] = submit("failing", flags=["--set", "lr=1e38"])
    for name, job in jobs.items():
        (state, status, restarts), found = outcome(job), inspect(name)
        steps = found["env_steps"]
        print(f"{name}: {state}, status {status}, {restarts} requeues; {found['status']} at {steps} steps", flush=True)
        if name in ("warned", "requeued"):
            assert state == "COMPLETED" and (restarts >= 2 if name == "warned" else restarts == 1)
            assert found["resumed_from"] and found["digest"] == digest
        elif name == "failing":
            assert (state, status, restarts, found["status"]) == ("FAILED", 1, 0, "failed")
        else:
            assert (state, restarts) == ("CANCELLED" if name == "cancelled" else "TIMEOUT", 0)
            last = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
            assert found["status"] == "stopped" and 0 < steps == last["env_steps"]
    print(f"{run('sinfo', '--version')}: both requeued jobs have the unbroken run's digest, {digest[:12]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), cluster(Path(folder)):
        main()
