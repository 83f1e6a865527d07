"""Where a corpus's files are: found, downloaded and unpacked."""
