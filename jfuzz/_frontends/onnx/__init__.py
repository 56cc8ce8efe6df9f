"""ONNX models as JAX functions. Only `load_onnx` imports this, as it needs the `onnx` package."""
