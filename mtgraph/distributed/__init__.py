"""The processes of one run: how they start, talk and stop."""
