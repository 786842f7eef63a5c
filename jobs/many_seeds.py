"""Five seeds, as many at a time as there are cores. Run it again to resume those that have not finished."""

import sys

import parmod as pm

job = pm.Job(env="CartPole-v1", modules={"agent": "ppo"}, steps=100_000, threads=1)

if __name__ == "__main__":
    job.main(sys.argv[1:] or ["--seeds", "0-4"])  # then try the verbs compare and plot
