"""The evaluator of formulas, its sums and its elementary functions."""
