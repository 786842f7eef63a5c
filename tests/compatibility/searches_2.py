"""The commands of the study and the search that are kept in release_2. Do not edit them."""

STUDY_STEPS, PBT_STEPS = 6000, 20000

_SETTINGS = "envs_per_worker=2 rollout_steps=10 threads=1 hidden=8 batch_size=10 epochs=1 keep_checkpoints=1"
_SETTINGS += f" steps={STUDY_STEPS} eval_every={STUDY_STEPS} eval_episodes=2 log_every=1000 tensorboard=false"
STUDY = ["train", "pqn", "CartPole-v1", "--seeds", "0-1", "--vary", "lr=0.001,0.01", "--parallel", "1"]
STUDY += ["--jobdir", "study", *(f"--set={setting}" for setting in _SETTINGS.split())]

PBT = ["tune", "pbt.toml", "--jobdir", "pbt"]
PBT_FILE = f"""agent = "pqn"
env = "CartPole-v1"
steps = {PBT_STEPS}
envs_per_worker = 2
rollout_steps = 10
hidden = [8]
batch_size = 10
epochs = 1
eval_every = 0
log_every = 2500
tensorboard = false
method = "pbt"
samples = 2
report_every = 5000
perturb_every = 5000
[space]
lr = {{ low = 0.0001, high = 0.01, log = true }}
"""
