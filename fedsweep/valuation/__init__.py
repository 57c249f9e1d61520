"""The methods that measure evidence, and solve it for each party's value."""
