"""A network's value in a nest of loops, which run inside one call on CPU."""
