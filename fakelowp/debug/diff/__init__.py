"""diff: names the node that spoils a model, and the cause."""
