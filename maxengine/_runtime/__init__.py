"""What every layer stands on: graphs, batches, meshes, processes, signals and the log."""
