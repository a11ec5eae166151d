"""h5py, with a file for each rank and a dataset for each of its shards."""
