"""This package computes a finished sweep's numbers: shares, statistics, and comparisons.

Its modules use these terms.

- An *axis* is a setting that a sweep can vary, and a *condition* is one value of one axis.
- A *trial* is the runs that have the same clients and initial model. They differ only in their
  strategy and replicate.
- A *panel* is a dataset together with its variant, such as a split by label or a scenario.
- A client's *total* is its weighted sum of values over the rounds, up to a *halting round* R.
- A client's *size share* is its fraction of all the training examples.
- The *budget moved* between two payouts is the fraction of the money that must change hands to turn
  one into the other.

Tables, figures and lemmas are numbered as in arXiv 2405.08044, "the paper".
"""
