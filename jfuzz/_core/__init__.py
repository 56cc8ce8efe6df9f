"""What every layer shares: types, trees, codes, random numbers, sharding and compiling."""
