"""What every operator's cases are drawn with. The operators' own recipes are in `cases`."""
