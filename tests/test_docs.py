import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from markdown.extensions.toc import slugify

from docs.update_settings import with_tables
from parmod.runtime.config.resolved import resolve
from tests.support.forking import forked_python
from tests.support.jobs import metrics

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run_block(page, text):
    """Runs the page's one example that has this text."""
    [code] = [code for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S) if text in code]
    Path("example.py").write_text(code)
    return runpy.run_path("example.py"), code


def explained(page):
    """The names in that page's section on metrics."""
    section = (ROOT / "docs" / page).read_text().partition("## Metrics")[2].partition("\n## ")[0]
    return {name for line in section.splitlines() for name in re.findall(r"`(\w+)`", line.split(" | ")[0])}


@pytest.mark.slow
@pytest.mark.without_xla
def test_the_readmes_job_script(cli):
    job = run_block("README.md", "pm.Job")[0]["job"]
    short = ["--steps", 32, "--set", "warmup_steps=0", "--set", "eval_episodes=1"]
    assert cli(*short, "--placement", "inline", job=job)[0] == 0
    assert json.loads(cli("inspect", "--json", job=job)[1])["status"] == "finished"
    logged = metrics(next(Path("runs").iterdir()))[-1].keys()
    assert {"agent/critic_loss", "model/loss", "eval_return"} <= logged
    assert {name for name in logged if "/" not in name} <= explained("jobs.md")


def follow_the_tutorial(cli, monkeypatch, *short):
    """Runs each of its blocks, with the flags `short` added to the training. Returns the names that they define."""
    (_, script), *blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    Path("inventory.py").write_text(script)
    monkeypatch.delitem(sys.modules, "inventory", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    job, names = runpy.run_path("inventory.py")["job"], {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            argv = shlex.split(line.removeprefix("python inventory.py"))
            status, _, errors = cli(*argv, *(short if "--seeds" in argv else ()), job=job)
            assert status == 0 and "warning" not in errors, errors
    assert len(names["last_lines"]) == 6 and Path("curves.pdf").exists() and Path("service.csv").exists()
    assert names["orders"].tolist() == names["exported_orders"].tolist()
    return names


@pytest.mark.slow
def test_the_tutorial_from_a_new_env_to_an_export(cli, monkeypatch):
    one_round = ["--steps", 1, "--envs-per-worker", 1, "--rollout-steps", 32, "--set", "epochs=1"]
    # An untrained shop may order too much to ever lose a sale, unless the demand exceeds its largest order.
    follow_the_tutorial(cli, monkeypatch, *one_round, "--set", "env_kwargs.demand=16", "--parallel", 1, "--threads", 1)


@pytest.mark.long
def test_the_tutorials_policy_learns_to_order(cli, monkeypatch):
    names = follow_the_tutorial(cli, monkeypatch)
    assert names["usual"]["mean_return"] > -60  # never ordering gets -140
    assert names["usual"]["mean_info"]["service_level"] > names["busy"]["mean_info"]["service_level"]
    assert names["orders"][0] > names["orders"][2]


def follow_the_log_tutorial(cli, customers, *short):
    """Returns the names that its blocks define, and what its last command printed."""
    names, output = {}, ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/log-tutorial.md").read_text(), re.S):
        if language == "python":
            exec(code.replace("20_000", customers), names)
        elif language == "toml":
            Path("offers.toml").write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            status, output, errors = cli(*shlex.split(line)[1:], *(short if "train" in line else ()))
            assert status == 0 and "warning" not in errors, errors
    return names, output


@pytest.mark.slow
def test_the_tutorial_from_a_csv_to_a_verdict(cli):
    names, output = follow_the_log_tutorial(cli, "300", "--steps", 20)
    assert "From 90 episodes" in output and "Verdict: unknown" in output and Path("verdict.png").exists()
    assert names["offer"] in names["offers"]


@pytest.mark.long
def test_the_log_tutorials_policy_is_better(cli):
    names, output = follow_the_log_tutorial(cli, "20_000")
    assert "Verdict: better" in output and (names["offer"], names["always_discount"]["verdict"]) == ("call", "worse")


def follow_the_constraints_page(cli, *short):
    """Returns the result of its evaluation."""
    job, page = run_block("docs/constraints.md", "class Offers")[0]["job"], (ROOT / "docs/constraints.md").read_text()
    train, evaluate, export = map(shlex.split, re.findall(r"^python offers.py(.*)", page, re.M))
    outcomes = [cli(*argv, job=job) for argv in ([*train, *short], [*evaluate, "--json"], export)]
    assert [(status, "warning" in errors) for status, _, errors in outcomes] == [(0, False)] * 3, outcomes
    return json.loads(outcomes[1][1])


@pytest.mark.slow
def test_the_constraints_page_from_an_env_to_an_export(cli):
    scores = follow_the_constraints_page(cli, "--steps", 1, "--set", "constraints.taken=1.1", "--set", "epochs=1")
    assert scores["constraints"]["taken"]["verdict"] == "kept"


@pytest.mark.long
def test_the_constraints_pages_seller_comes_near_the_optimum(cli):
    scores = follow_the_constraints_page(cli)
    assert scores["constraints"]["taken"]["verdict"] != "broken" and scores["mean_return"] > 0.9 * 510


@pytest.mark.slow
@pytest.mark.without_xla
def test_the_example_agent_is_short_and_sound(cli):
    names, code = run_block("docs/writing-a-module.md", "class SoftQ")
    assert len(code.splitlines()) < 80
    status, output, _ = cli("check", "--no-probes", job=names["job"])
    assert status == 0, output


@pytest.mark.long
def test_the_example_agent_learns(cli):
    job = run_block("docs/writing-a-module.md", "class SoftQ")[0]["job"]
    assert cli("check", job=job)[:2] == (0, "SoftQ passes every check.\n")
    assert job.run().best["mean_return"] > 100


@pytest.mark.without_xla
def test_the_on_policy_example_trains():
    job = run_block("docs/writing-a-module.md", "class Reinforce")[0]["job"]
    job.run("job", steps=1, rollout_steps=64, eval_every=0)
    assert metrics("job")[-1]["agent/entropy"] > 0


@pytest.mark.slow
@pytest.mark.without_xla
def test_the_other_examples_of_modules():
    lines = []
    job = run_block("docs/writing-a-module.md", "class CountBonus")[0]["job"]
    job.callbacks = (lines.append,)
    job.run(steps=1000, eval_every=0)
    assert lines[-1]["counts/states_seen"] > 5
    assert run_block("docs/writing-a-module.md", "def mine")[0]["job"].run(steps=16, eval_every=0).status == "finished"
    run_block("docs/writing-a-module.md", "def test_my_agent")[0]["test_my_agent"]()


@pytest.mark.slow
@pytest.mark.without_xla
@pytest.mark.parametrize(("agent", "scope"), [("Switch", "swing"), ("TwoLevels", "worker")])
def test_the_hierarchies_train(agent, scope):
    job = run_block("docs/hierarchies.md", f"class {agent}")[0]["job"]
    job.run("job", steps=128, eval_every=0, **{f"{scope}.warmup_steps": 0})
    assert f"{scope}/critic_loss" in metrics("job")[-1]


@pytest.mark.slow
def test_the_shop_in_tensorflow_runs_as_a_study():
    run_block("docs/tensor-envs.md", "class Inventory")
    done = forked_python("example.py", "--seeds", "0,1", "--steps", 1, "--rollout-steps", 32, "--eval-every", 0)
    assert done.returncode == 0, done.stderr
    assert "info/lost_sales" in metrics("runs/tensor-inventory/seed=1")[-1]
    assert "each round is one call" in Path("runs/tensor-inventory/seed=1/job.log").read_text()


@pytest.mark.slow
@pytest.mark.without_xla
def test_the_module_that_reads_the_forward_model():
    job = run_block("docs/model-based.md", "class ModelCheck")[0]["job"]
    job.run("job", steps=32, log_every=1, eval_every=0, model={"hidden": [4], "updates_per_round": 1})
    first, second = (line["check/reward_error"] for line in metrics("job"))
    assert 0 < second < first  # by then the model knows the rewards' mean


@pytest.mark.slow
def test_the_shop_in_tensorflow_is_the_tutorials():
    names = run_block("docs/tensor-envs.md", "class Inventory")[0]

    def mean_return(env):
        env.reset(seed=0)
        total = 0
        for _ in range(100):
            total += sum(env.step(4)[1] for _ in range(30))
            env.reset()
        return total / 100

    original = run_block("docs/tutorial.md", "class Inventory")[0]["Inventory"]
    assert mean_return(names["Inventory"](6).as_gymnasium()) == pytest.approx(mean_return(original(6)), rel=0.08)


@pytest.mark.without_xla
def test_the_mujoco_model_trains():
    run_block("docs/envs.md", "class Puck")[0]["job"].run(
        "job", steps=1, envs_per_worker=2, rollout_steps=50, eval_every=0
    )
    assert metrics("job")[-1]["episode_length"] == 50


def test_the_dataset_pages_file_trains_its_module():
    run_block("docs/datasets.md", "np.savez")
    summary = run_block("docs/datasets.md", "class MeanReward")[0]["job"].run(dataset="logs.npz")
    assert summary.best["value"] == pytest.approx(1 / 12, abs=0.04)  # the variance of its uniform rewards


def test_the_job_of_two_policies_resolves():
    modules = resolve(run_block("docs/several-agents.md", "pm.Job")[0]["job"]).modules
    assert [(module.name, module.agents) for module in modules.values()] == [
        ("ppo", ("listener_0",)),
        ("dqn", ("speaker_0",)),
    ]


@pytest.mark.slow
@pytest.mark.without_xla
def test_the_memory_pages_agent_acts_alike_loaded_and_exported(cli):
    short = ["--steps", 512, "--eval-every", 0]
    assert cli("train", "ppo", "parmod/CartPoleNoVelocity", "--set", "memory=gru", *short)[0] == 0
    assert cli("export", "runs/ppo-parmod_CartPoleNoVelocity-seed0")[0] == 0
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.S)[:2]:
        exec(code, names)
    assert names["actions"] == names["exported_actions"] and set(names["actions"]) == {0, 1}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current(page):
    text = page.read_text()
    assert with_tables(text) == text, "run python docs/update_settings.py"


def test_the_readmes_links_and_anchors_resolve():
    """MkDocs checks those of the other pages."""
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text()):
        assert (ROOT / target).exists(), target
        headings = re.findall(r"^#+ (.*)", (ROOT / target).read_text(), re.M) if anchor else [""]
        assert anchor in [slugify(heading, "-") for heading in headings], f"{target}#{anchor}"


def test_the_files_that_the_manual_names_exist():
    named = {path for page in PAGES for path in re.findall(r"[` ]((?:\w+/)+\w+\.(?:py|txt))\b", page.read_text())}
    assert len(named) > 20
    assert not [path for path in named if not (ROOT / path).exists() and not (ROOT / "parmod" / path).exists()]


def test_the_api_reference_describes_every_public_name():
    sections = re.findall(r"^## (\S+)\n(.*?)^::: \1$", (ROOT / "docs/api.md").read_text(), re.M | re.S)
    assert {"parmod", "parmod.agents", "parmod.modules.networks"} <= dict(sections).keys()
    for module, table in sections:
        rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", table, re.M)
        assert [name for name, _, _ in rows] == list(importlib.import_module(module).__all__)
        # The built site leaves out what has no docstring.
        assert not [name for name, _, summary in rows if not summary]
    assert "| `compiled` | `(function=None, *, loop=False, jit=True, sharded=None)` |" in dict(sections)["parmod"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3", "crossq", "muzero", "tqc", "pqn", "tdmpc2"])
def test_each_metric_is_explained(name, trained):
    logged = {key for line in metrics(trained(name)) for key in line}
    agents_metrics = {key.removeprefix("agent/") for key in logged if key.startswith("agent/")}
    assert agents_metrics == explained(f"agents/{name}.md")
    assert {key for key in logged if not key.startswith("agent/")} <= explained("jobs.md")


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*.py")), ids=lambda script: script.name)
def test_job_scripts_resolve(script):
    assert resolve(runpy.run_path(str(script))["job"]).acting_scope == "agent"


def test_presets_name_only_real_settings():
    import parmod as pm
    from parmod.runtime.config.job_config import JobConfig
    from parmod.utils import registry, settings

    for cls in (pm.lookup("module", name) for name in registry.names("module")):
        for preset in cls.presets.values():
            given = {key: value for key, value in preset.items() if key not in settings.fields_of(JobConfig)}
            assert settings.to_json(settings.build(cls.Config, given)).items() >= given.items()
