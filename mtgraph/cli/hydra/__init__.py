"""The glue to Hydra, which no other package imports."""
