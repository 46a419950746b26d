"""Tell users what is wrong with their data, and why their loop waits."""
