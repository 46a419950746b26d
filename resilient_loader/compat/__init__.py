"""Private names of torch and CPython, and the system calls that only Linux has: what a new release may break."""
