import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

# Any module stands in for TensorFlow, whose import would take seconds. The handler runs after parmod's.
PROGRAM = """
import atexit, gc, os, sys, zipfile
atexit.register(lambda: print(gc.get_freeze_count() > 0))
from parmod.system.fast_exit import skip_needless_collections
atexit.register(skip_needless_collections)
sys.modules["tensorflow"] = gc

class Agent:
    def __init__(self, log):
        self.log, self.cycle = log, self

class Robot(Agent):
    def __del__(self, create=os.open, write=os.write, flags=os.O_WRONLY | os.O_CREAT):
        write(create(self.log, flags), b"parked")

def logging(file):
    file.write("kept")
    return Agent(file)

def tidy():
    try:
        yield
    finally:
        with open("out", "w") as file:
            file.write("tidied")

"""


def leaves_quickly(code):
    done = subprocess.run([sys.executable, "-c", PROGRAM + code], capture_output=True, text=True, check=True)
    return done.stdout.strip() == "True"


def test_it_leaves_quickly_if_no_file_holds_anything_back():
    assert leaves_quickly("a = logging(open('out', 'w')); a.log.close(); b = open('out', 'rb')")
    assert leaves_quickly("import socket; a = socket.socketpair(); b = os.walk('.'); next(b)")
    assert leaves_quickly("import asyncio, redis; a = redis.Redis(), asyncio.new_event_loop(), asyncio.sleep(1)")


@pytest.mark.parametrize(
    ("code", "content"),
    [
        ("log = open('out', 'w'); log.write('kept')", "kept"),
        ("agent = Agent(open('out', 'wb')); agent.log.write(b'kept')", "kept"),
        ("agent = logging(open('out', 'w'))", "kept"),
        ("robot = Robot('out')", "parked"),
        ("native_writer = os.open('out', os.O_WRONLY | os.O_CREAT)", None),
        ("pipe = open(os.pipe()[1], 'w')", None),
        ("agent = Agent(tidy()); next(agent.log)", None),
        ("async def own(): pass\nwaiting = own()", None),
    ],
)
def test_pythons_own_way_out_stays_if_a_finaliser_may_matter(code, content):
    assert not leaves_quickly(code)
    assert content is None or Path("out").read_text() == content


def test_ale_reports_no_leaks():
    code = "import ale_py; game = Agent(ale_py.ALEInterface()); del game"
    done = subprocess.run([sys.executable, "-c", PROGRAM + code], capture_output=True, text=True, check=True)
    assert "leaked" not in done.stderr


def test_an_archive_that_was_left_open_is_whole():
    assert not leaves_quickly("book = zipfile.ZipFile('out', 'w'); book.writestr('page', 'kept')")
    assert zipfile.ZipFile("out").read("page") == b"kept"
