"""PettingZoo envs, with several agents each."""
