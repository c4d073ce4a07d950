"""Frozen inference beside ONNX Runtime, OpenVINO and Inductor: `python -m benchmarks.frozen.race --help`."""
