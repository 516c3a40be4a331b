"""The classifier, its feature space, and the checked way to run it."""

from fastrob.model.batch import Batch, Shared
from fastrob.model.classifier import Classifier
from fastrob.model.model import Model
from fastrob.model.space import Space

__all__ = ["Batch", "Classifier", "Model", "Shared", "Space"]
