"""Taggers: a label for each token, or spans of tokens."""

from cellwright.tasks.settings.tag import Settings
from cellwright.tasks.tag.model import Tagger

train = Tagger.train

__all__ = ["Settings", "Tagger", "train"]
