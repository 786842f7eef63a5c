"""The verbs and their flags. Each verb's code is imported only when it runs."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import parmod
from parmod.runtime.config.foreign_names import foreign_hint
from parmod.runtime.config.job_config import JobConfig
from parmod.utils import settings
from parmod.utils.errors import UsageError, unknown

# Job settings that have a flag of their own. --set reaches all of them.
FLAGS = (
    "steps",
    "seed",
    "workers",
    "envs_per_worker",
    "rollout_steps",
    "threads",
    "shards",
    "learners",
    "placement",
    "ray_address",
    "lag",
    "mode",
    "store",
    "checkpoint_every",
    "eval_every",
)


def assignments(texts: list[str], flag: str = "--set", example: str = "lr=3e-4") -> dict[str, Any]:
    """The settings in a flag's KEY=VALUE texts. The values get their types later."""
    given: dict[str, Any] = {}
    for assignment in texts:
        key, has_value, value = assignment.partition("=")
        if not (key.strip() and has_value):
            raise UsageError(f"{flag} takes KEY=VALUE, as in {flag} {example}, not {assignment!r}.")
        if key.strip() == "log_info" and given.get("log_info") and value:  # its keys add up
            value = f"{given['log_info']},{value}"
        given[key.strip()] = settings.Untyped(value)
    settings.require_shallow(given)
    return given


def added_modules(arguments: argparse.Namespace) -> dict[str, str]:
    """The names that --module gives, by scope."""
    added = assignments(arguments.module, "--module", "model=forward_model")
    if len(added) < len(arguments.module):
        raise UsageError("--module names a scope twice. Give each module its own.")
    return {scope: str(name).strip() for scope, name in added.items()}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _metavar(annotation: Any) -> str:
    choices = getattr(annotation, "__args__", None)
    if choices and type(None) not in choices:
        return "|".join(map(str, choices))
    return "N" if annotation is int else "TEXT"


def _add_start_flags(verb: argparse.ArgumentParser) -> None:
    fields = settings.fields_of(JobConfig)
    verb.add_argument("--jobdir", metavar="DIR", help="the job's folder (default: runs/AGENT-ENV-seedN)")
    for name in FLAGS:
        field = fields[name]
        verb.add_argument("--" + name.replace("_", "-"), metavar=_metavar(field.type), help=field.metadata["help"])
    verb.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting; see `parmod list`")
    verb.add_argument(
        "--dataset",
        action="append",
        metavar="PATH",
        help="learn from a CSV, Parquet, .npz or HDF5 file, or Minari's data",
    )
    verb.add_argument(
        "--tracker", action="append", metavar="mlflow|wandb", help="also send the metrics to this tracker"
    )
    verb.add_argument("--config", metavar="FILE", help="settings in TOML, YAML or JSON; flags override it")
    verb.add_argument("--max-minutes", metavar="M", help="after this long, write a checkpoint and exit with status 75")
    verb.add_argument("--allow-changes", action="store_true", help="resume although settings or code differ")
    verb.add_argument("--init-from", metavar="DIR[:SCOPE[/PATH]]", help="start a new job from another job's weights")
    verb.add_argument("--skip-lost-segments", action="store_true", help="resume without lost parts of a buffer")
    verb.add_argument("--mirror", metavar="TARGET", help="keep a copy of the folder there, by the two commands below")
    verb.add_argument("--sync-command", metavar="TEMPLATE", help="default: rsync -a -s {source}/ {target}/")
    verb.add_argument("--delete-command", metavar="TEMPLATE", help="removes a pruned path, as in rm -rf {target}")
    verb.add_argument("--quiet", action="store_true", help="print only warnings and errors")


def _build(is_script: bool) -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog=None if is_script else "parmod", description="Reinforcement learning on TensorFlow 2.")
    parser.add_argument("--version", action="version", version=parmod.__version__)
    verbs = parser.add_subparsers(metavar="VERB", required=True)

    def add(name: str, handler: str, summary: str, folder: str = "") -> argparse.ArgumentParser:
        verb = verbs.add_parser(name, help=summary, description=summary)
        verb.set_defaults(handler=handler)
        if folder:
            verb.add_argument("folder", metavar=folder, nargs="?" if is_script else None, help="the job")
        verb.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="load a module or .py file that registers agents and envs, or defines the job",
        )
        return verb

    train = add("train", "train:train", "train an agent, or resume the same job")
    if not is_script:
        train.add_argument("agent", metavar="AGENT", nargs="?", help="a registered agent, such as ppo")
        train.add_argument("env", metavar="ENV", nargs="?", help="a Gymnasium id, a registered env, or MODULE:FACTORY")
    _add_start_flags(train)
    train.add_argument("--overwrite", action="store_true", help="replace the job in the folder with a new one")
    study = train.add_argument_group("a study", "Runs every combination, each in a folder under --jobdir.")
    study.add_argument("--seeds", action="append", default=[], metavar="LIST", help="such as 0,1,2 or 0-4")
    study.add_argument(
        "--vary", action="append", default=[], metavar="KEY=A,B", help="values of a setting, of agent or of env"
    )
    study.add_argument("--parallel", metavar="N", help="runs at a time (default: as many as fill the cores)")
    _add_start_flags(add("resume", "train:resume", "resume a job with its stored settings", "DIR|URL"))

    evaluate = add(
        "eval", "evaluate:evaluate", "play greedy episodes with a trained agent, or judge it on a log", "DIR"
    )
    evaluate.add_argument("--episodes", metavar="N", help="default: 20")
    evaluate.add_argument("--dataset", metavar="LOG", help="play nothing, and estimate the return from this log")
    evaluate.add_argument("--out", metavar="FILE", help="also write .csv, .md or .json, or for a log a figure, as .png")
    evaluate.add_argument("--video", metavar="FILE", help="record the first env's episodes as .mp4 or .gif")
    export = add("export", "export:export", "write the greedy policy as ONNX, a SavedModel or LiteRT", "DIR")
    export.add_argument("--out", metavar="FOLDER", help="default: DIR/export")
    export.add_argument("--format", action="append", help="of onnx, saved_model and litert; default: the first two")
    export.add_argument(
        "--int8", action="store_true", help="quantise the LiteRT model, which is then the default format"
    )
    export.add_argument("--episodes", metavar="N", help="how many to play with each format, to measure it; 0 is none")
    export.add_argument("--policy", metavar="NAME", help="export only the policy with this scope or agent")
    export.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as eval_search=false")
    collect = add("collect", "collect:collect", "write a policy's episodes, or its replay buffer, as a dataset", "DIR")
    collect.add_argument("--out", metavar="PATH", required=True, help="a .csv or .parquet file, or a Minari folder")
    collect.add_argument("--episodes", metavar="N", help="how many to play")
    collect.add_argument(
        "--noise", metavar="X", help="noise as a share of half a Box's range, or the share of random discrete actions"
    )
    collect.add_argument("--seed", metavar="N", help="for the resets and the noise (default: the job's)")
    collect.add_argument("--replay", action="store_true", help="write the agent's replay buffer, and play nothing")
    for verb in (evaluate, collect):
        verb.add_argument("--env", metavar="ENV", help="play this env in place of the job's")
        verb.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as env_kwargs.g=5")
    for verb in (evaluate, export, collect):
        verb.add_argument("--allow-changes", action="store_true", help="proceed although the code has been edited")
        verb.add_argument("--best", action="store_true", help="use the best checkpoint, not the newest")
        verb.add_argument("--checkpoint", metavar="STEPS", help="use the one at these steps; `inspect` lists them")
    inspect = add("inspect", "inspect:inspect", "show a job's status, steps and digest", "DIR|URL")
    inspect.add_argument("--verify", action="store_true", help="check every file of every checkpoint")

    plot = add("plot", "plot:plot", "draw learning curves, with a panel for each env and a colour for each method")
    compare = add("compare", "compare:compare", "tabulate the scores of groups of runs, with their uncertainty")
    for verb in (plot, compare):
        verb.add_argument("folders", metavar="DIR", nargs="*" if is_script else "+", help="jobs, or folders of jobs")
        verb.add_argument("--label", action="append", default=[], metavar="OLD=NEW", help="rename a method or an env")
    plot.add_argument("--out", default="curves.png", metavar="FILE", help=".png, .svg or .pdf (default: curves.png)")
    plot.add_argument("--x", default="steps", choices=("steps", "time"), help="default: steps")
    plot.add_argument(
        "--metric", action="append", default=[], metavar="NAME", help="repeatable; default: the one that compare scores"
    )
    plot.add_argument("--smooth", default="1", metavar="N", help="average each run over its last N logged values")
    plot.add_argument("--size", metavar="WxH", help="of the figure, in inches, as in 6.75x2.5")
    plot.add_argument("--font-size", default="10", metavar="POINTS", help="default: 10")
    for flag, what in (
        ("--title", "the note on top"),
        ("--xlabel", "the x axes' label"),
        ("--ylabel", "the y axes' label"),
    ):
        plot.add_argument(flag, metavar="TEXT", help=f"in place of {what}")
    compare.add_argument("--metric", action="append", default=[], metavar="NAME", help="default: eval_return")
    compare.add_argument("--last", default="1", metavar="N", help="a run's score is the mean of its last N values")
    compare.add_argument("--at", metavar="STEPS", help="take the scores there, and not at the end of each run")
    compare.add_argument("--better", choices=("max", "min"), help="default: max, or best_mode for the metric best_by")
    compare.add_argument("--baseline", metavar="GROUP", help="a label, a part of one or a folder; default: the first")
    compare.add_argument(
        "--range",
        action="append",
        default=[],
        metavar="[ENV=]WORST,BEST",
        help="the scores that count as 0 and 1 when envs are pooled; default: the worst and best run's",
    )
    compare.add_argument("--out", metavar="FILE", help="also write the table as .csv, .md, .tex or .json")
    for verb in (evaluate, inspect, compare):
        verb.add_argument("--json", action="store_true", help="print one JSON object and nothing else")

    check = add("check", "check:check", "run a module in a tiny job, and report its mistakes")
    if not is_script:
        check.add_argument(
            "agent", metavar="AGENT", nargs="?", help="a module, or a class of --import; default: all those"
        )
        check.add_argument(
            "env", metavar="ENV", nargs="?", help="an env, or a class of --import; default: the probe env"
        )
    check.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the tiny job")
    check.add_argument("--no-probes", action="store_true", help="skip the probe envs, which test learning")
    for verb in (train, check):
        verb.add_argument(
            "--module",
            action="append",
            default=[],
            metavar="SCOPE=NAME",
            help="add a module, as in model=forward_model",
        )
    check.set_defaults(quiet=True)  # the progress of its scratch jobs is no finding

    tune = add("tune", "tune:tune", "search for the best settings on Ray, or resume the same search")
    tune.add_argument("file", metavar="FILE", help="a job file with a method and a [space] table")
    tune.add_argument("--jobdir", metavar="DIR", help="for the trials and best.toml (default: runs/ and FILE's name)")
    tune.add_argument("--store", metavar="URL", help="keep the trials in this folder or s3:// URL instead")
    tune.add_argument("--ray-address", metavar="ADDRESS", help="a Ray cluster to join; it needs a shared --store")
    tune.add_argument("--allow-changes", action="store_true", help="resume although the job's settings or code differ")
    tune.add_argument("--overwrite", action="store_true", help="replace the search in that place with this one")

    worker = add("worker", "worker:join", "collect for an async job through its store, until the job ends")
    worker.add_argument("url", metavar="URL", help="the job's store, or its policy_store")
    worker.add_argument("--helper", action="store_true", help="run side tasks, such as reanalyse, instead")
    worker.add_argument("--wait", default="300", metavar="SECONDS", help="for the trainer to start (default: 300)")

    listing = add("list", "catalog:show", "list what is registered, or the settings of the job or of an agent")
    listing.add_argument("topic", nargs="?", metavar="CATEGORY|job|AGENT")
    listing.add_argument("env", nargs="?", metavar="ENV", help="show the values that the agent's presets give there")
    return parser, verbs.choices


def parse(argv: Sequence[str], *, is_script: bool) -> argparse.Namespace:
    parser, verbs = _build(is_script)
    argv = list(argv)
    if is_script and (not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"))):
        argv.insert(0, "train")
    if not argv or argv[0].startswith("-"):
        return parser.parse_args(argv or ["--help"])
    if argv[0] not in verbs:
        raise UsageError(unknown("verb", argv[0], verbs))
    verb = verbs[argv[0]]
    while "--range" in argv[:-1]:  # or argparse would take -300,-100 for a flag
        place = argv.index("--range")
        argv[place : place + 2] = ["=".join(argv[place : place + 2])]
    arguments, extra = verb.parse_known_intermixed_args(argv[1:])
    if extra and extra[0].startswith("-"):
        flags = re.findall(r"--[a-z-]+", verb.format_usage())
        hint = " Other settings are given as --set KEY=VALUE." if "--set" in flags else ""
        flag = extra[0].partition("=")[0]
        foreign = foreign_hint(flag.lstrip("-").replace("-", "_")) if hint else None
        raise UsageError(
            (f"Unknown flag {flag!r}. {foreign}" if foreign else unknown("flag", flag, flags, shown=8)) + hint
        )
    if extra:
        verb.error(f"Unexpected argument {extra[0]!r}")
    return arguments
