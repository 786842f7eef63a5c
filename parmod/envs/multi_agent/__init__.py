"""Multi-agent envs, with either of PettingZoo's APIs."""
