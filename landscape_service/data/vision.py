"""Batches for an image classifier, from a folder that has a folder for each class."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, islice, zip_longest
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor

from landscape_service.core.errors import JobError, listed, require_exists
from landscape_service.data.files import library

_ENDINGS = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MOST_LISTED = 20


def images(
    model: str, path: str, samples: int = 32, batch_size: int = 16
) -> list[dict[str, Tensor]]:
    """Up to `samples` images, taken from each class in turn. Other files are ignored.

    A class's folder must be named after one of the model's labels.
    """
    transformers = library("transformers")
    files = _files_by_class(Path(path))
    labels = _labels_of(list(files), transformers.AutoConfig.from_pretrained(model).id2label)
    by_class = [[(file, labels[name]) for file in own] for name, own in files.items()]
    chosen = list(islice(filter(None, chain(*zip_longest(*by_class))), samples))
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    batches = []
    for start in range(0, len(chosen), batch_size):
        paths, targets = zip(*chosen[start : start + batch_size], strict=True)
        inputs = processor(list(map(_opened, paths)), return_tensors="pt")
        batches.append({**inputs, "labels": torch.tensor(targets)})
    return batches


def _files_by_class(root: Path) -> dict[str, list[Path]]:
    """The images under each folder in `root`, in the order of their names."""
    require_exists(root)
    files = defaultdict(list)
    for folder in sorted(root.iterdir()):
        for file in sorted(folder.rglob("*")):
            is_hidden = any(part.startswith((".", "__")) for part in file.relative_to(root).parts)
            if file.suffix.lower() in _ENDINGS and file.is_file() and not is_hidden:
                files[folder.name].append(file)
    if not files:
        raise JobError(
            f"{root} is empty of images. Give a folder with a folder of images for each class."
        )
    return files


def _labels_of(folders: list[str], id2label: Mapping[int, str]) -> dict[str, int]:
    """Finds the one label that each folder names, as a whole or by one of its comma's parts."""
    wholes, parts = defaultdict(set), defaultdict(set)
    for number, label in id2label.items():
        wholes[_plain(label)].add(number)
        for part in label.split(","):
            parts[_plain(part)].add(number)
    found = {name: wholes[_plain(name)] or parts[_plain(name)] for name in folders}
    if unknown := [name for name, numbers in found.items() if not numbers]:
        raise JobError(
            f"These folders name none of the model's labels: {listed(unknown, _MOST_LISTED)}.\n"
            f"Its labels are: {listed(map(repr, id2label.values()), _MOST_LISTED)}.\n"
            "Rename the folders. The model's config.json has all its labels."
        )
    for name, numbers in found.items():
        if len(numbers) > 1:
            choices = listed(repr(id2label[number]) for number in sorted(numbers))
            raise JobError(f"The folder {name} could be any of {choices}. Give it a whole label.")
    return {name: min(numbers) for name, numbers in found.items()}


def _plain(name: str) -> str:
    """A name without its letter case, and with one space for each run of separators."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _opened(file: Path) -> Image:
    """Decodes an image as RGB, turned as its camera recorded."""
    try:
        decoder = library("datasets").Image(mode="RGB")
        image: Image = decoder.decode_example({"path": None, "bytes": file.read_bytes()})
    except OSError as error:
        raise JobError(f"{file} is damaged, or is no image. Remove it.") from error
    return image
