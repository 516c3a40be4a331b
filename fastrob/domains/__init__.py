"""Classifiers for images, text and tables, each with the feature space that suits its data."""

from fastrob.domains.image.classifier import image_classifier
from fastrob.domains.table.building import tabular_classifier
from fastrob.domains.text.classifier import text_classifier

__all__ = ["image_classifier", "tabular_classifier", "text_classifier"]
