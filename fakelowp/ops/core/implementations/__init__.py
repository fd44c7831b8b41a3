"""The door for a device's own operators, functions and fusions. The built-in devices use it too."""
