"""Reading, typing, checking and encoding a user's table."""
