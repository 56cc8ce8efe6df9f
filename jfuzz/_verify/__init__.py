"""The host loops of `jfuzz.verify` and `jfuzz.analyze_noise`, and what they return."""
