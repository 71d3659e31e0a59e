"""Language models over words or characters."""

from cellwright.tasks.lm.model import LanguageModel
from cellwright.tasks.lm.timing import step_seconds
from cellwright.tasks.settings.lm import PRESETS, Settings

train = LanguageModel.train

__all__ = ["PRESETS", "LanguageModel", "Settings", "step_seconds", "train"]
