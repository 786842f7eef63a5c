"""TD-MPC2: a latent world model, and a planner in it."""
