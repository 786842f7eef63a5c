import gc
import os
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# No test may reach beyond loopback, so switch off whatever calls out by default.
_home = tempfile.TemporaryDirectory(prefix="parmod-home-")
Path(_home.name, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")  # or Ray asks cloud metadata
os.environ.setdefault("PYENV_ROOT", str(Path.home() / ".pyenv"))
os.environ.setdefault("MPLCONFIGDIR", str(Path.home() / ".cache" / "matplotlib"))
os.environ.update(
    HOME=_home.name,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    ORT_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    MINIO_UPDATE="off",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    XLA_FLAGS="--xla_cpu_parallel_codegen_split_count=1",  # the same code for two thirds of the CPU time
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
)
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share their parent's, which start empty
    os.environ["PARMOD_TESTS_RUNS"] = tempfile.mkdtemp(dir=_home.name)
    os.environ["PARMOD_CACHE"] = str(Path(_home.name, "graphs"))
# Ray lowers its workers' priority, and beside other tests they then run several times slower.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


def pytest_addoption(parser):
    parser.addoption("--xla", action="store_true", help="compile the updates of tests marked without_xla too")


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    """A worker takes a whole file, or all tests that share Ray. Slow groups go first, so that both end together."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            params = item.callspec.params if hasattr(item, "callspec") else {}
            needs_ray = "ray_address" in item.fixturenames or params.get("store_url") == "actor"
            group = "ray" if needs_ray else item.path.relative_to(ROOT / "tests")
            item.add_marker(pytest.mark.xdist_group(str(group)))
    groups = {item: item.get_closest_marker("xdist_group").args[0] for item in items}
    slow = Counter(groups[item] for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow[groups[item]], groups[item]))


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    from parmod.system.libraries import set_threads

    set_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _lasting_objects_frozen():
    """Traces and libraries pile up in a worker, until each full garbage collection takes seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _without_xla(request, monkeypatch):
    """Compiling a graph that no other test has takes seconds, and running it a few times takes none."""
    if request.node.get_closest_marker("without_xla") and not request.config.getoption("xla"):
        from parmod.graphs.compiled import Compiled

        assert "trained" not in request.fixturenames, "the shared runs have XLA's rounding"
        build = Compiled.__init__
        monkeypatch.setattr(Compiled, "__init__", lambda *given, **options: build(*given, **options | {"jit": False}))
        # As with convolutions, each step is then a call, and no loop over them is traced.
        monkeypatch.setattr(sys.modules[Compiled.__module__], "_runs_step_by_step", lambda *_: True)


@pytest.fixture(autouse=True)
def _quick_starts(monkeypatch):
    """Much of a tiny job's time, and of no effect here. Child processes still do both."""
    monkeypatch.setattr(os, "fsync", os.fstat)  # no test cuts the power
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda *_: None)  # `_one_thread` has set them


@pytest.fixture(autouse=True)
def _own_folder_and_registry(tmp_path, monkeypatch):
    from parmod.utils import registry

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", registry.user_entries())


@pytest.fixture(autouse=True)
def _no_alarm_handler_is_left():
    """A job yields SIGALRM to any other handler, so a later test of its time limit would hang."""
    yield
    left = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    assert left == signal.SIG_DFL


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns (status, stdout, stderr)."""
    from parmod.cli.main import run

    def call(*argv, job=None):
        capsys.readouterr()
        return run([str(argument) for argument in argv], job), *capsys.readouterr()

    return call


def _server(name, tmp_path_factory):
    from tests.support import servers

    server = getattr(servers, name)(tmp_path_factory.mktemp(name))
    yield server
    server.stop()


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    yield from _server("Redis", tmp_path_factory)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    yield from _server("Minio", tmp_path_factory)


@pytest.fixture(scope="session")
def ray_address():
    """A Ray with four CPUs, which this process has not joined."""
    from parmod.runtime.placements.ray_cluster import connected

    with connected(None, 4) as ray:
        address = ray.get_runtime_context().gcs_address
        ray.shutdown()
        yield address


@pytest.fixture(scope="module")
def local_ray(ray_address):
    """The ray module, joined to that Ray."""
    from parmod.runtime.placements.ray_cluster import connected

    with connected(ray_address, 0) as ray:
        yield ray


@pytest.fixture
def trained():
    """Gives the shared run of that name, as in `trained("sac")`. See tests/support/trained.py."""
    from tests.support.trained import Runs

    runs = Runs(Path(os.environ["PARMOD_TESTS_RUNS"]))
    yield runs
    runs.assert_unchanged()


@pytest.fixture
def store_url(request, tmp_path):
    """Parametrised indirectly by the kind of store. Gives the URL of a run by its name."""
    unique = os.urandom(4).hex()
    if request.param in ("redis", "s3"):
        return lambda run="run": request.getfixturevalue(request.param).url(f"{unique}/{run}")
    if request.param == "actor":
        request.getfixturevalue("local_ray")
    base = tmp_path / "store é" if request.param == "folder" else f"{request.param}://{unique}"
    return lambda run="run": f"{base}/{run}"
