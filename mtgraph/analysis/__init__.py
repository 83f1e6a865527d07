"""Tables, pages and plots of finished runs."""
