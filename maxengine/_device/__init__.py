"""What is traced and runs on the device. It knows nothing of files, logs or signals."""
