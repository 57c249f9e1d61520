"""Running any kind of study on Ray, in batches of runs that are called shards."""
