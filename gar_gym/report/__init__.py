"""A run's results as tables, figures and one page."""
