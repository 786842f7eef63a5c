"""What parmod calls the settings of Stable-Baselines3 and its Zoo. Errors and the migration guide both use this."""

from typing import NamedTuple


class Counterpart(NamedTuple):
    name: str | None
    note: str = ""


COUNTERPARTS = {
    "n_timesteps": Counterpart("steps"),
    "total_timesteps": Counterpart("steps"),
    "n_envs": Counterpart("envs_per_worker", "There are `workers` times as many envs"),
    "n_steps": Counterpart("rollout_steps", "For n-step returns, set `n_step`"),
    "train_freq": Counterpart("rollout_steps"),
    "gradient_steps": Counterpart("updates_per_round", "Or set `updates_per_step`"),
    "learning_rate": Counterpart("lr", "For a linear schedule, add `schedules.lr=linear:0`"),
    "learning_starts": Counterpart("warmup_steps"),
    "n_epochs": Counterpart("epochs"),
    "clip_range": Counterpart("clip"),
    "ent_coef": Counterpart("entropy_weight", "SAC and CrossQ learn it, starting from `temperature`"),
    "vf_coef": Counterpart("value_weight", "The value loss has a factor of one half, so double it"),
    "target_update_interval": Counterpart("target_every"),
    "exploration_fraction": Counterpart("explore_steps", "It counts steps, and is no share of the run"),
    "exploration_final_eps": Counterpart("final_epsilon"),
    "target_policy_noise": Counterpart("target_noise"),
    "noise_std": Counterpart("action_noise"),
    "policy_kwargs": Counterpart("hidden", "See also `activation`, `log_std` and `model`"),
    "net_arch": Counterpart("hidden"),
    "activation_fn": Counterpart("activation"),
    "log_std_init": Counterpart("log_std"),
    "features_extractor_class": Counterpart("model", "It names a registered encoder"),
    "features_extractor_kwargs": Counterpart("model_kwargs"),
    "optimizer_kwargs": Counterpart("weight_decay", "See also `beta1` and `beta2`"),
    "n_quantiles": Counterpart("atoms"),
    "top_quantiles_to_drop_per_net": Counterpart("dropped_atoms"),
    "lstm_hidden_size": Counterpart("memory_size", "For RecurrentPPO, set `memory=lstm` on PPO"),
    "n_lstm_layers": Counterpart(None, "A memory has one layer"),
    "shared_lstm": Counterpart(None, "The actor and the critic have a memory each"),
    "enable_critic_lstm": Counterpart(None, "The actor and the critic have a memory each"),
    "normalize": Counterpart("normalize_obs", "There is also `normalize_reward`"),
    "norm_obs": Counterpart("normalize_obs"),
    "norm_reward": Counterpart("normalize_reward"),
    "env_wrapper": Counterpart("preprocessors", "It names registered wrappers"),
    "replay_buffer_class": Counterpart("hindsight", "See also `prioritized`"),
    "goal_selection_strategy": Counterpart("hindsight"),
    "n_sampled_goal": Counterpart("hindsight_share", "For n goals it is n / (n + 1)"),
    "eval_freq": Counterpart("eval_every"),
    "n_eval_episodes": Counterpart("eval_episodes"),
    "save_freq": Counterpart("checkpoint_every"),
    "log_interval": Counterpart("log_every", "It counts env steps"),
    "tensorboard_log": Counterpart("tensorboard", "The files go in the job's folder"),
    "policy": Counterpart(None, "The networks follow from the observation space. For an LSTM, set `memory=lstm`"),
    "use_sde": Counterpart(None, "There is no state-dependent exploration"),
    "sde_sample_freq": Counterpart(None, "There is no state-dependent exploration"),
    "target_kl": Counterpart(None, "PPO always runs all of its `epochs`"),
    "clip_range_vf": Counterpart(None, "Values are not clipped"),
    "exploration_initial_eps": Counterpart("epsilon"),
    "noise_type": Counterpart(None, "TD3's noise is always normal"),
}


def foreign_hint(name: str) -> str | None:
    if name not in COUNTERPARTS:
        return None
    counterpart, note = COUNTERPARTS[name]
    verdict = f"here it is {counterpart!r}" if counterpart else "parmod has no such setting"
    return f"That is a name of Stable-Baselines3 or its Zoo; {verdict}." + (f" {note}." if note else "")
