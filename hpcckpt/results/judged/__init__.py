"""Pure functions of one run, or of a list of them. They read no file and format no number."""
