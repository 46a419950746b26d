"""Why the training loop waits, and what its workers will miss. It all runs in the main process."""
