"""What stands behind Caffe2's API: its operators, its runtime and its offload."""
