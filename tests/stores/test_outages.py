import signal
import threading
import time
from pathlib import Path

import pytest

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.stores import DataStore, LeaseLostError, StoreError
from parmod.stores.backends import MemoryBackend
from parmod.stores.deadlines import Patience
from tests.support.jobs import small_job
from tests.support.modules import Linear
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(redis):
    proxy = Proxy(redis, delay=1)
    yield proxy
    proxy.close()


def failing_at(moment, proxy, fault, **settings):
    def fail(line):
        if line["env_steps"] == moment:
            proxy.fault = fault

    return small_job(callbacks=[fail], jobdir="job", store=proxy.url(Path.cwd().name), lease_seconds=0.5, **settings)


@pytest.mark.parametrize("fault", ["mute", "reset", "slow"])
def test_the_last_upload_ends_by_store_timeout(cli, proxy, fault):
    job, began = failing_at(100, proxy, fault, store_timeout=1), time.monotonic()
    status, _, errors = cli(job=job)
    assert status == 1 and errors.count("only on this disk") == 1 and time.monotonic() - began < 20  # a read has 30 s
    assert JobFolder("job").summary().env_steps == 100 and ("reset by peer" in errors) == (fault == "reset")


def test_a_stop_waits_for_part_of_its_grace_and_is_no_failure(cli, proxy):
    job = failing_at(10, proxy, "mute", steps=10**9, grace_seconds=4)
    job.callbacks += (lambda line: signal.raise_signal(signal.SIGUSR1),)
    status, _, errors = cli(job=job)
    assert (
        status == 75
        and "only on this disk" in errors
        and "for 1 s" in errors
        and JobFolder("job").summary().status == "stopped"
    )


@pytest.mark.slow
def test_async_mode_saves_its_last_round_when_its_store_is_gone(cli, proxy):
    status, _, errors = cli(job=failing_at(50, proxy, "mute", mode="async", store_timeout=3, steps=10**9))
    assert status == 1 and "only on this disk" in errors and JobFolder("job").summary().env_steps == 50


def test_the_first_contact_ends_by_store_timeout(cli, proxy):
    proxy.fault = "mute"
    for argv, seconds in ((["train", "--store", proxy.url("first")], 0.4), (["resume", proxy.url("first")], 0.2)):
        status, _, errors = cli(*argv, "--set", "store_timeout=0.4", job=small_job())
        assert status == 2 and f"mute or too slow for {seconds} s" in errors


def test_a_transfer_that_keeps_up_may_go_on_but_earns_no_reserve():
    patience = Patience(5)
    for _ in range(1000):
        patience.spend(1, 2_000_000)
    assert patience.left == 5
    patience.spend(4, 1_000_000)
    assert patience.left == 2


@pytest.mark.parametrize("method", ["put", "delete"])
def test_a_write_that_arrives_after_it_was_given_up_undoes_nothing(monkeypatch, method):
    url, held, real = f"memory://late-{method}", [], getattr(MemoryBackend, method)

    def hold(*arguments):
        if arguments[1].startswith("files-pointer" if method == "put" else "files-blobs"):
            held.append(arguments)
            raise TimeoutError
        real(*arguments)

    def save(text):
        Path("sent/file").write_text(text)
        store.save_to_store()

    store, reader = DataStore(url), DataStore(url)
    store.setup_checkpoint_dir("sent"), reader.setup_checkpoint_dir("fetched")
    store.mark_ready()
    save("a")
    with monkeypatch.context() as outage, pytest.raises(StoreError):
        outage.setattr(MemoryBackend, method, hold)
        save("b")
    save("a")
    real(*held[0])
    assert reader.load_from_store() == [] and Path("fetched/file").read_text() == "a"
    assert reader.trainer_state() == "ready"
    store.undeploy()


@pytest.mark.parametrize("moment", [0, 1])
def test_nor_does_one_whose_second_try_got_through(monkeypatch, moment):
    url, seen, put = f"memory://twice-{moment}", [], MemoryBackend.put

    def reset_once(*arguments):
        if arguments[1].startswith("policy-pointer"):
            seen.append(arguments)
            if len(seen) == moment + 1:
                raise ConnectionResetError
        put(*arguments)

    monkeypatch.setattr(MemoryBackend, "put", reset_once)
    store = DataStore(url)
    assert [store.save_policy(value) for value in range(4)] == [1, 2, 3, 4]
    put(*seen[moment])
    assert DataStore(url).load_policy(1) == 3
    store.undeploy()


def test_quick_polls_do_not_add_up_but_slow_ones_do():
    patience = Patience(5)
    for seconds in [0.2] * 100 + [1.5] * 2:
        with patience.renewed_if_quick():
            patience.spend(seconds)
    assert patience.left == 2


def test_an_outage_of_the_users_own_store_saves_no_half_round():
    class Publishing(Linear):
        def train(self):
            self.rounds = getattr(self, "rounds", 0) + 1
            if self.rounds == 2:
                raise StoreError("down")

    with pytest.raises(StoreError):
        small_job(agent=Publishing).run("job")
    assert JobFolder("job").summary().checkpoints == [0]


def test_no_wait_outlasts_its_patience_behind_another_threads_request(monkeypatch):
    store, asked, answered = DataStore("memory://behind"), threading.Event(), threading.Event()
    lease = store.acquire()
    monkeypatch.setattr(MemoryBackend, "names", lambda *_: asked.set() or (answered.wait(30) and []))
    uploader = threading.Thread(target=lease.check)
    uploader.start(), asked.wait(30)
    with pytest.raises(StoreError, match="mute"), Patience(0.2).for_all_requests():
        store.end_of_policies()
    answered.set(), uploader.join(), store.undeploy()


def test_a_doubted_trainer_yields_to_one_that_has_taken_over():
    first, second = (DataStore("memory://taken", lease_seconds=0.1) for _ in range(2))
    first.acquire().stop_renewing()
    first.lease.doubt_epoch()
    second.save_policy(2)
    with pytest.raises(LeaseLostError):
        first.save_policy(1)
    assert DataStore("memory://taken").load_policy() == 2
    second.undeploy()


@pytest.mark.parametrize(
    ("policy", "limit", "evicts"),
    [("allkeys-lru", "9gb", True), ("allkeys-lru", 0, False), ("volatile-lru", "9gb", False)],
)
def test_a_redis_that_may_evict_takes_no_new_job(cli, redis, policy, limit, evicts):
    client, old = DataStore(redis.url()).backend._backend._named, redis.url(f"old-{policy}-{limit}")
    small_job().run("old", store=old, steps=10)
    client.config_set("maxmemory-policy", policy, "maxmemory", limit)
    try:
        new = cli("--store", redis.url(f"new-{policy}-{limit}"), job=small_job(jobdir="new"))
        resumed = cli("--store", old, "--steps", 20, job=small_job(jobdir="old"))
    finally:
        client.config_set("maxmemory-policy", "noeviction", "maxmemory", 0)
    assert (new[0], resumed[0]) == (2 * evicts, 0)
    assert [errors.count("Set the policy to noeviction") for _, _, errors in (new, resumed)] == [evicts] * 2


def test_an_s3_urls_options_are_not_taken_as_text(s3):
    url = s3.url()
    store = DataStore(f"{url}&region=eu-west-1&anon=false&requester_pays=no")
    store.deploy()
    assert store.backend._backend._fs.s3.meta.region_name == "eu-west-1"
    for option, message in [("anon=true", "Access Denied"), ("anon=maybe", "anon must be"), ("regoin=x", "'region'")]:
        with pytest.raises(pm.UsageError, match=message):
            DataStore(f"{url}&{option}").deploy()
