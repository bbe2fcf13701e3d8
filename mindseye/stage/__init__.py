"""What every script keeps track of: what decides an output, what is done already, and how to resume."""
