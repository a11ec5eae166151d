"""Resolves the settings, the site and the workload into one frozen Plan, or refuses them."""
