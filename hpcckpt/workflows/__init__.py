"""What each command does with a run or a study. Here the jobs and the results meet."""
