"""Speed, always as a ratio to a peer that is timed in the same run."""
