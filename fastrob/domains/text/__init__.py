"""Text: words as features, which other words replace, or whose embeddings move."""
