"""A network's value in nested loops, which run inside one call on CPU."""
