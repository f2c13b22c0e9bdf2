"""The product and its peers, timed in turn in one run."""
