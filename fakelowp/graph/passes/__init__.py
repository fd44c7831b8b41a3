"""What is decided about a graph before it runs."""
