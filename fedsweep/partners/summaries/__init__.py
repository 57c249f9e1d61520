"""The sums by which a partner's rows are valued, and the private summary in which they are sent.

A summary is made in four steps. ``conforming`` reads the partner's table as the agreed
``dictionary`` describes it, ``releases`` computes sums to which one person can add only a bounded
amount, ``noise`` adds Gaussian noise to them, and ``summary`` writes the file. At the payer,
``denoising`` turns the noisy sums back into estimates that the rule by rows can value.
"""
