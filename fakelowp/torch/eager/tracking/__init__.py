"""What a graph would show, and eager code has to remember from one operator to the next."""
