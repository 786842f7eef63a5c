"""Where the modules and names of earlier releases are now. Paths are within `parmod`."""


def _moved(old: str, new: str, files: str) -> dict[str, str]:
    return {f"{old}.{file}": f"{new}.{file}" for file in files.split()}


def _now_in(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


MOVED = {
    **_moved("modules", "agents", "crossq dqn forward_model muzero ppo presets sac task_selector td3"),
    **_moved("modules.muzero", "agents.muzero", "agent model search targets"),
    "modules.continuous": "modules.networks",
    "modules.soft": "agents.sac",
    **_moved("runtime", "runtime.checkpoints", "buffer_files job_log metrics"),
    **_moved("runtime", "runtime.workers", "evaluation learner replicas worker"),
    "runtime.durability": "runtime.checkpoints.backup_targets",
    "runtime.envs": "envs",
    **_moved("runtime.envs", "envs", "group making snapshots tracked vector"),
    "runtime.export": "runtime.trained.export",
    "runtime.free_running": "runtime.loop.collectors.asynchronous",
    "runtime.free_worker": "runtime.workers.async_worker",
    "runtime.job": "job",
    "runtime.jobdir": "runtime.checkpoints.folder",
    "runtime.launch": "runtime.loop.session",
    "runtime.lockstep": "runtime.loop.collectors.lockstep",
    "runtime.module_state": "state.module_state",
    "runtime.placements.nursery": "runtime.placements.fork_server",
    "runtime.placements.remote": "runtime.placements.rpc",
    "runtime.plan": "runtime.config.resolved",
    "runtime.remotes": "runtime.checkpoints.backup",
    "runtime.resuming": "runtime.loop.resuming",
    "runtime.run": "runtime.loop.trainer",
    "runtime.shared_storage": "stores.shared_storage",
    "runtime.stopping": "utils.signals",
    "runtime.team": "runtime.loop.hosts",
    "runtime.tune": "tuning",
    **_moved("runtime.tune", "tuning", "search space trainable"),
    **_moved("utils", "envs", "preprocessors toy_envs"),
    **_moved("utils", "graphs", "adam canonical compiled fast onnx_graph tracing weights"),
    "utils.hdf5": "buffers.hdf5",
    "utils.legacy": "state.legacy",
    "utils.settings_files": "runtime.config.settings_files",
    "utils.state": "state",
    **_moved("utils.state", "state", "keras_parts leaves params replica snapshot walker"),
}

# By today's module: an old name or Class.attribute, and its new name there, or MODULE:NAME elsewhere.
RENAMED = {
    "agents.presets": {
        name.upper(): f"agents:{name}.presets" for name in ("CrossQ", "DQN", "MuZero", "PPO", "SAC", "TD3")
    },
    "agents.sac": _now_in("_released.soft", "SoftAgent"),
    "envs.group": _now_in("envs.masks", "flat_mask"),
    "job": _now_in("runtime.config.spec", "Callback ModuleRecipe module"),
    "modules.networks": _now_in("modules.distributions", "ActionScale") | _now_in("agents.sac", "critic_loss"),
    "stores.backends": {"StoreError": "stores.waiting:StoreError", "open_backend": "stores.guard:GuardedBackend"},
    "runtime.checkpoints": _now_in(
        "runtime.checkpoints.format",
        "CHECKPOINTS DAMAGED FORMAT MANIFEST SEGMENTS Checkpoint Checkpoints Manifest Piece choose_checkpoint "
        "problem_with read_checkpoint refuse_newer_format sealed way_past_lost_segments",
    ),
    "runtime.checkpoints.backup": {"Remotes": "Backups"},
    "runtime.checkpoints.backup_targets": {"Remote": "BackupTarget", "Uploader": "runtime.checkpoints.backup:Uploader"},
    "runtime.config": _now_in("runtime.config.job_config", "AFFECT_LEARNING ENV_SETTINGS JobConfig"),
    "runtime.config.resolved": {"ModulePlan": "ResolvedModule", "Plan": "ResolvedJob", "make_plan": "resolve"},
    "runtime.loop.collectors.asynchronous": {"FreeRunning": "AsyncCollector"},
    "runtime.loop.collectors.lockstep": {"Lockstep": "LockstepCollector"},
    "runtime.loop.hosts": {"Team": "HostGroup"},
    "runtime.loop.resuming": {"plan_to_resume": "resolve_for_resume"},
    "runtime.loop.session": {
        "Launch": "Session",
        "run_job": "runtime.loop.running:run_job",
        "Session.plan": "resolved",
        "Session.remotes": "backups",
        "Session.run": "trainer",
    },
    "runtime.loop.trainer": {"Run": "Trainer", "Trainer.plan": "resolved", "Trainer.team": "hosts"},
    "runtime.placements.base": {"Placement.plan": "resolved"}
    | _now_in("runtime.placements", "open_placement")
    | _now_in("utils.errors", "HostLostError"),
    "runtime.placements.fork_server": {"Nursery": "ForkServer"},
    "runtime.placements.rpc": {"Shipment": "CodeBundle"},
    "runtime.trained": _now_in("runtime.trained.loading", "Trained job_for load")
    | _now_in("runtime.checkpoints.folder", "whole_checkpoint")
    | _now_in("runtime.loop.init_from", "initialise_from"),
    "runtime.trained.loading": {"Trained.plan": "resolved"},
    "runtime.workers.async_worker": {"FreeWorker": "AsyncWorker"},
    "state.walker": {"in_scopes": "is_under"},
    "utils.files": _now_in("utils.temporary", "TEMPORARY"),
}
