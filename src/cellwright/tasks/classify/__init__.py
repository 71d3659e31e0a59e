"""Classifiers of texts and of numeric sequences."""

from cellwright.tasks.classify.model import Classifier
from cellwright.tasks.settings.classify import Settings

train = Classifier.train

__all__ = ["Classifier", "Settings", "train"]
