"""Records what a PyTorch device computes, for `fakelowp capture`."""
