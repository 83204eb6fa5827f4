"""A directory of checkpoints, and saving any NNX object in one."""
