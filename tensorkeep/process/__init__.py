"""Living in a process that gets signals, forks and exits. It imports nothing else of ours."""
