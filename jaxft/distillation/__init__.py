"""A small student network that imitates a run, and runs on ONNX Runtime."""
