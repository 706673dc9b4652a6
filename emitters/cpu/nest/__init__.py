"""Loop nests: choosing the lanes, unrolling, cuts and work groups of one statement."""
