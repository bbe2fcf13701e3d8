"""The files that stages pass to one another, and the files that people bring."""
