"""Three sites train a linear model of digits with Flower, and fedsweep records the rounds."""
