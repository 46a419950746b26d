"""The code that runs only in a child process: a worker, or the template that forks workers."""
