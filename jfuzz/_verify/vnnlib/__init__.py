"""Properties in VNN-LIB 1.0, as the verification competition writes them, on ONNX models."""
