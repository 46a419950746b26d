"""The messages between the main process and a worker, the socket that they use, and shared memory for tensors."""
