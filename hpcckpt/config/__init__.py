"""What was asked for: the settings, the site profiles, and the places that they come from."""
