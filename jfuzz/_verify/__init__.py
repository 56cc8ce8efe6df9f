"""`jfuzz.verify`, `jfuzz.output_range` and `jfuzz.analyze_noise`, and what they return."""
