import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.stores import DataStore
from parmod.stores.parameters import redact
from parmod.system.files import sha256_of
from tests.support.forking import wait_until
from tests.support.jobs import small_job
from tests.support.servers import PASSWORD

WRITER = """
import sys, numpy as np
from parmod.stores import DataStore
store = DataStore(sys.argv[1], lease_seconds=0.3)
store.acquire()
version = store.get_info()["policy_version"]
while True:
    version = store.save_policy(np.full(600_000, version + 1.0))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "store_url", ["folder", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("redis", "s3"))], indirect=True
)
def test_readers_never_get_a_torn_or_older_policy_from_a_writer_that_is_killed(store_url):
    url, done, rng = store_url(), threading.Event(), random.Random(0)

    def read():
        store, versions = DataStore(url), []
        while not done.wait(0.002):
            if found := store.load_value("policy"):
                assert (found[1] == found[0]).all() and len(found[1]) == 600_000
                versions.append(found[0])
        return versions

    watcher = DataStore(url)
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read) for _ in range(4)]
        try:
            for _ in range(3):
                target = watcher.newest_version("policy") + 4
                with subprocess.Popen([sys.executable, "-c", WRITER, url]) as writer:
                    try:
                        wait_until(lambda target=target: watcher.newest_version("policy") >= target, pause=0.02)
                        time.sleep(rng.uniform(0, 0.2))
                    finally:
                        writer.kill()
        finally:
            done.set()
    for versions in (reader.result() for reader in readers):
        assert versions == sorted(versions) and len(set(versions)) >= 3
    watcher.load_policy(1)
    with pytest.raises(pm.ParmodError, match="gone silent"):
        watcher.load_policy(30)


@pytest.mark.long
@pytest.mark.parametrize("store_url", ["redis", "s3"], indirect=True)
def test_a_file_over_512_mb(store_url):
    store = DataStore(store_url())
    store.setup_checkpoint_dir("job")
    np.arange(68_000_000).tofile("job/large")
    checksum = sha256_of(Path("job/large"))
    store.save_to_store()
    Path("job/large").unlink()
    store.load_from_store()
    assert sha256_of(Path("job/large")) == checksum
    Path("job/large").unlink()
    store.undeploy()


@pytest.mark.parametrize(
    ("store_url", "fault"),
    [(kind, fault) for kind in ("redis", "s3") for fault in ("password", "closed")]
    + [("s3", "bucket"), ("redis", "mute")],
    indirect=["store_url"],
)
def test_a_bad_store_gives_one_message_without_the_password(cli, monkeypatch, store_url, fault):
    url = store_url()
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if fault == "mute":
            other.listen()
            monkeypatch.setattr("parmod.stores.data_store.FIRST_CONTACT_SECONDS", 0.3)
        port = url.partition("127.0.0.1:")[2].partition("/")[0]
        wrong = {"password": (PASSWORD, PASSWORD + "x"), "bucket": ("@bucket", "@absent")}
        url = url.replace(*wrong.get(fault, (f":{port}", f":{other.getsockname()[1]}")))
        status, _, errors = cli("--store", url, job=small_job(jobdir="job"))
    assert status == 2 and len(errors.splitlines()) == 1 and redact(url) in errors and PASSWORD not in errors
    assert not Path("job").exists()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:p@ss/w?rd@host:1/run", "redis://host:1/run"),
        ("redis://user:pass@host/run", "redis://user@host/run"),
        ("s3://bucket/run?secret=x&anon=1&token=y", "s3://bucket/run?anon=1"),
        ("a:b@c", "a:b@c"),
    ],
)
def test_redaction(url, shown):
    assert redact(url) == shown


@pytest.mark.slow
def test_an_actor_serves_the_primitives_to_every_store_of_its_name(local_ray):
    first, second = DataStore("actor://primitives"), DataStore("actor://primitives")
    first.deploy()
    first.save_policy("policy")
    assert second.load_policy(1) == "policy"
    first.undeploy()
    assert second.get_info()["state"] == "absent"


def test_a_redis_urls_options_reach_the_client(redis):
    url = redis.url().replace("/0/", "/")
    DataStore(f"{url}?db=3&socket_timeout=2&ssl=false").backend.put("a/b", b"1")
    assert [DataStore(own).backend.get("a/b") for own in (url, f"{url}?db=3")] == [None, b"1"]
    for wrong, message in [(f"{url}?bd=3", "Unknown option"), (f"{url}?db=x", "'db'"), (f"{redis.url()}?db=3", "two")]:
        with pytest.raises(pm.UsageError, match=message):
            DataStore(wrong)
