"""What a dataset keeps for itself, rewound for a retry and carried to another process."""
