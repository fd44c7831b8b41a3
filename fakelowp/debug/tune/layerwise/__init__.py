"""The search among layers: what each can be given, and how the choice is made and written."""
