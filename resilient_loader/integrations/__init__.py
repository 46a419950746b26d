"""All that knows another framework or launcher: `install()`, Accelerate, Lightning and the command line."""
