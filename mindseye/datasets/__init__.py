"""Published data sets and people's own tables, brought to rows. Only prepare.py uses this package."""
