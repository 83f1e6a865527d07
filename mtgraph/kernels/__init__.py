"""Fast paths. Each is tested against a plain reference, and none changes a result."""
