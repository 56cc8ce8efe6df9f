"""`jfuzz.analyze_noise`, and the report that it returns."""
