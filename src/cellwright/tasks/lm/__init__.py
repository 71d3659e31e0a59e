"""Language models over words or characters."""

from cellwright.tasks.lm.model import LanguageModel
from cellwright.tasks.lm.settings import PRESETS, Settings
from cellwright.tasks.lm.timing import step_seconds
from cellwright.tasks.lm.training import train

__all__ = ["PRESETS", "LanguageModel", "Settings", "step_seconds", "train"]
