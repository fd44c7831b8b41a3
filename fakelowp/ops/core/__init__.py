"""The registry of operators, and what an operator is written with."""
