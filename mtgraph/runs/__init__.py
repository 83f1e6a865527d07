"""The run folder, and the records kept in it."""
