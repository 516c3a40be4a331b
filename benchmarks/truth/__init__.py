"""Methods and criteria against causes that were planted in models, and that the models provably use."""
