"""Other trainers' config files as ours."""
