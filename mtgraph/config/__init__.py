"""Typed settings. Every default lives here; the YAML files hold only what differs."""
