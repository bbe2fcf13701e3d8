"""The books that every script keeps: what decides an output, what is done already, and how to resume."""
