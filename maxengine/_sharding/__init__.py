"""Where arrays live: the mesh, the layouts on it, and the processes that hold them."""
