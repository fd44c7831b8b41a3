"""What diff, tune and explain share: a model run twice, and the measures of its errors."""
