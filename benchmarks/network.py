"""Several machines on one Linux host, each with its own network namespace, processes and disk. It needs root.

Their only link is a switch in this process, which delays packets, limits their rate, and can be cut. So it needs no
netem in the kernel, and nothing can leave the host.
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import secrets
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

DISK = "/mnt"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 60_000  # few packets, so that Python keeps up
_ACK_BYTES = 100
_BOOT = f"""
mount -t tmpfs disk {DISK} && mount -t tmpfs memory /dev/shm && ip link set lo up
printf 'provider:\\n  type: local\\n' > {DISK}/ray_bootstrap_config.yaml  # or Ray asks which cloud it is on
echo && exec cat
"""
_ENVIRONMENT = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), DISK) | {
    "PARMOD_CACHE": f"{DISK}/cache",
    "PYTHONPATH": str(Path(__file__).parent.parent),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or Ray stays on loopback
    "PYTHONUNBUFFERED": "1",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "ORT_DISABLE_TELEMETRY": "1",
}


class Machine:
    """All of its processes end with its first, which ends with this process at the latest."""

    def __init__(self, address):
        self.address, self.is_cut = address, False
        isolated = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", _BOOT]
        self._holder = subprocess.Popen(isolated, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE))
        assert self._holder.stdout.readline(), self._holder.stderr.read()
        [self._first] = psutil.Process(self._holder.pid).children()
        self.disk = Path(f"/proc/{self._first.pid}/root{DISK}")
        self.cable = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        request = fcntl.ioctl(self.cable, _TUNSETIFF, struct.pack("16sH22x", b"parmod%d", _TUN_WITHOUT_HEADER))
        name = request[:16].rstrip(b"\0").decode()
        subprocess.run(["ip", "link", "set", name, "netns", str(self._first.pid)], check=True)
        self.run("sh", "-ec", f"ip address add {address}/24 dev {name}; ip link set {name} mtu {_MTU} up")

    def start(self, *command, is_piped=False):
        """Unless it is piped, its output goes to output.txt on the machine's disk."""
        enter = ["nsenter", "--target", str(self._first.pid), "--net", "--mount", "--pid", f"--wdns={DISK}"]
        with (self.disk / "output.txt").open("a") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE if is_piped else log, "stderr": log}
            return subprocess.Popen([*enter, *map(str, command)], env=os.environ | _ENVIRONMENT, text=True, **streams)

    def run(self, *command):
        assert self.start(*command).wait(120) == 0, self.output()

    def output(self):
        return (self.disk / "output.txt").read_text()

    def kill(self):
        """As a power cut does: no connection is closed."""
        self.is_cut = True
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first.kill()
        self._holder.communicate()


class Network:
    """A head and some nodes. `delay` is one way, and `bits_per_second` holds for each direction of each machine."""

    def __init__(self, nodes, *, delay=0.0, bits_per_second=1e10):
        self.delay, self.bits_per_second = delay, bits_per_second
        self.traffic = Counter()  # bytes, by the addresses of the sender and the receiver
        self._machines, self._is_open = {}, True
        self.head, *self.nodes = (self._new_machine() for _ in range(1 + nodes))
        self._switch = threading.Thread(target=self._forward_packets, daemon=True)
        self._switch.start()

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self._is_open = False
        self._switch.join()
        for machine in self._machines.values():
            machine.kill()
            os.close(machine.cable)

    def _new_machine(self):
        address = f"192.0.2.{len(self._machines) + 1}"  # a range that is reserved for examples
        self._machines = self._machines | {address: Machine(address)}
        return self._machines[address]

    def start_ray(self, cpus):
        """Returns its address. The head has no CPUs, so all work is on the nodes."""
        self._cpus, self._address = cpus, f"{self.head.address}:6379"
        self._start_ray(self.head, "--head", "--num-cpus=0", "--include-dashboard=false")
        for node in self.nodes:
            self._join(node)
        return self._address

    def add_node(self):
        self.nodes.append(self._new_machine())
        self._join(self.nodes[-1])

    def _join(self, node):
        self._start_ray(node, f"--address={self._address}", f"--num-cpus={self._cpus}")

    def _start_ray(self, machine, *options):
        """As a service does, it starts again if it ends, which a node's does once the head has given it up."""
        command = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-ip-address={machine.address}"]
        machine.start("sh", "-c", 'while :; do "$@"; done', "sh", *command, "--object-store-memory=500000000", *options)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in machine.output():
            assert time.monotonic() < deadline, machine.output()
            time.sleep(0.1)

    def _forward_packets(self):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), -15)  # the machines keep every core busy
        in_flight, numbers, busy_until = [], itertools.count(), Counter()
        while self._is_open:
            cables = {machine.cable: machine for machine in self._machines.values()}
            pause = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else 0.05
            for cable in select.select(cables, [], [], pause)[0]:
                with contextlib.suppress(OSError):  # a dead machine's
                    packet, sender = os.read(cable, _MTU), cables[cable]
                    receiver = self._machines.get(socket.inet_ntoa(packet[16:20])) if packet[0] >> 4 == 4 else None
                    if receiver and not (sender.is_cut or receiver.is_cut):
                        self.traffic[sender.address, receiver.address] += len(packet)
                        due = self._sent_at(packet, sender, receiver, busy_until) + self.delay
                        heapq.heappush(in_flight, (due, next(numbers), receiver.cable, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):
                    os.write(*heapq.heappop(in_flight)[2:])

    def _sent_at(self, packet, sender, receiver, busy_until):
        """Bare acknowledgements pass the queues, as they would behind small packets."""
        now, seconds = time.monotonic(), 8 * len(packet) / self.bits_per_second
        if len(packet) < _ACK_BYTES and packet[9] == socket.IPPROTO_TCP and len(packet) == 20 + 4 * (packet[32] >> 4):
            return now
        left = busy_until[sender, "out"] = max(now, busy_until[sender, "out"]) + seconds
        busy_until[receiver, "in"] = max(left, busy_until[receiver, "in"] + seconds)
        return busy_until[receiver, "in"]
