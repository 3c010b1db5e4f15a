"""Ready-made calls for a job: batches from a file or a folder, for a model of Hugging Face's.

Each takes `model`, an id on the Hub or a saved folder, whose own tokenizer or processor it uses.
"""

from landscape_service.data.language import answers, exact_match, text
from landscape_service.data.vision import images

__all__ = ["answers", "exact_match", "images", "text"]
