"""The round loop, which advances many federations at once and scores each round's coalitions."""
