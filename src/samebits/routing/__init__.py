"""Where tokens went: traces and their summaries, skewed loads for tests, and a balancer."""
