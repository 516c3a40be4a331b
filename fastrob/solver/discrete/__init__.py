"""The solver for features that take only some values, such as categories and whole numbers."""
