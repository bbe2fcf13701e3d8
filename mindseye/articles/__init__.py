"""What only illustrate.py needs. No lesson imports this package."""
