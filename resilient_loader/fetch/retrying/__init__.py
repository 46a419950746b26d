"""Carry a retry out. `retry/` says which errors get one, and when."""
