"""The largest sizes that settings may have. They lie far above real use, and turn a slip of the keys into an error."""

WORKERS = 4_096
SHARDS = 1_024
ENVS = 1_000_000  # of all workers together
THREADS = 1_024
ROLLOUT = 10_000_000
EPISODES = 1_000_000
SECONDS = 100_000_000  # a timer cannot hold much more
WIDTH = 65_536
BATCH = 1_000_000
UPDATES = 1_000_000
EPOCHS = 10_000
HORIZON = 10_000
SIMULATIONS = 100_000
POOL = 1_000  # each worker builds a copy of a policy for each
TRIALS = 100_000
RUNS = 10_000  # of a study
ATOMS = 1_000  # the quantile loss compares every pair
NESTING = 50  # levels of tables and lists in a setting
