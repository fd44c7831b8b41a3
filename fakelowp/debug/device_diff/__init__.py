"""diff for a device that has to give its reference's very bits: a backend, or saved tensors."""
