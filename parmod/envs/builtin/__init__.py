"""The envs and preprocessors that come with parmod."""
