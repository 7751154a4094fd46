"""Understanding a fit: tables, control limits, contributions and likelihoods."""
