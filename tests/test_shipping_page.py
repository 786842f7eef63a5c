"""The examples of docs/shipping.md take the actions that `predict` takes."""

import contextlib
import json
import os
import queue
import re
import runpy
import shlex
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.cli.main import run
from tests.support import servers

pytestmark = pytest.mark.slow
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (Path(__file__).parents[1] / "docs/shipping.md").read_text(), re.S)
OBS = np.random.default_rng(0).normal(0, 0.2, (500, 4)).astype(np.float32)
OFFLINE_CHROMIUM = [
    *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--user-data-dir=profile"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def example(text):
    [code] = [code for _, code in BLOCKS if text in code]
    return code


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipping")
    with contextlib.chdir(folder):
        train, export = (shlex.split(line)[1:] for line in example("parmod train").splitlines())
        assert run([*train, "--steps", "1", "--threads", "1"], None) == run(export, None) == 0
        actions = pm.load("runs/pole", best=True).predict(OBS).tolist()
    assert set(actions) == {0, 1}
    return folder / "policy", actions


@pytest.fixture
def actions(exported):
    Path("policy").symlink_to(exported[0])
    return exported[1]


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_the_service(actions):
    Path("service.py").write_text(example("BaseHTTPRequestHandler"))
    post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with serving(runpy.run_path("service.py")["Policy"]) as url:
        assert json.load(post(url, json.dumps({"obs": OBS.tolist()}).encode())) == {"action": actions}
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(url, b'{"obs": [[1]]}')


def test_litert_without_tensorflow_or_parmod(actions):
    np.save("obs.npy", OBS)
    hidden = "import sys; sys.modules.update(tensorflow=None, parmod=None)\n"
    code = hidden + example("Interpreter") + 'print(policy(obs=np.load("obs.npy"))["action"].tolist())'
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert json.loads(printed.splitlines()[-1]) == actions


def test_the_page_in_a_browser(actions):
    servers.require("chromium")
    if not (library := os.environ.get("ONNXRUNTIME_WEB")):
        servers.skip_outside_ci("needs ONNXRUNTIME_WEB, the folder that `npm install onnxruntime-web` makes")
    Path("node_modules").mkdir()
    Path("node_modules/onnxruntime-web").symlink_to(library)
    report = f"""
      const taken = [];
      for (const obs of {OBS.tolist()}) taken.push(await act(obs));
      fetch("/", {{ method: "POST", body: JSON.stringify([document.querySelector("output").textContent, taken]) }});
    </script>"""
    Path("index.html").write_text(example("<!doctype").replace("</script>", report))
    reports = queue.Queue()

    class Site(SimpleHTTPRequestHandler):
        def do_POST(self):
            reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204), self.end_headers()

    with serving(Site) as url, subprocess.Popen([*OFFLINE_CHROMIUM, url], start_new_session=True) as browser:
        try:
            shown, taken = reports.get(timeout=180)
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
    assert shown in ("0", "1") and taken == actions
