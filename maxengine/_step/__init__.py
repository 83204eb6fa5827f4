"""The code that is traced and runs on the device. It knows nothing of files or signals."""
