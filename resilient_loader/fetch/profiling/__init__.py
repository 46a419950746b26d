"""Measure where a fetching process's time goes, cheaply enough to be always on."""
