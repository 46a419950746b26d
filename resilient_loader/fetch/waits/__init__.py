"""See what the fetching threads are waiting for."""
