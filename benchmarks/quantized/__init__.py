"""Int8 beside float32 peers and ONNX Runtime's own int8: `python -m benchmarks.quantized.race --help`."""
