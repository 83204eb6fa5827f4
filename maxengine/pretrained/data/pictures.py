"""The pictures of some examples: checked as those are read, and encoded when a batch needs them.

In a row of ids, each token of a picture is that picture's number, which is above any id. So rows
are packed, merged and compared as any others are, and hold no pixels.
"""

import functools
import hashlib
import io
import itertools
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxengine._forest import Images
from maxengine._state.batch import MustRead
from maxengine.pretrained.data import pixels, tags
from maxengine.pretrained.data.columns import USE_CONVERT
from maxengine.pretrained.data.forms import Example
from maxengine.pretrained.data.records import Located, Place, naming
from maxengine.pretrained.data.spool import Spool
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.data.trees import Row

IMAGES = MustRead("images")
IMAGES.why = (
    "Without it the model would not see these examples' pictures. Pass it to the model as images=."
)
_FIRST_NUMBER = 2**62


class _Shape(NamedTuple):
    """The ids that pictures of one size are written as, and the grid of their embeddings."""

    ids: np.ndarray
    rows: int
    columns: int


class _Picture(NamedTuple):
    place: str
    shape: _Shape
    read: Callable[[], Any]
    may_change: bool


def are_pictures(tokens: np.ndarray) -> np.ndarray:
    return tokens >= np.int64(_FIRST_NUMBER)


def end_of_pictures(tokens: np.ndarray) -> int:
    """Returns how many tokens it takes to hold all of a row's pictures."""
    return int(np.flatnonzero(are_pictures(tokens)).max(initial=-1)) + 1


class Pictures:
    """Knows where each picture is, and how it is written. It is false while it has none.

    Without a processor it changes nothing, and the forms refuse examples with images.
    """

    def __init__(self, template: Template) -> None:
        self._template, self.processor = template, template.processor
        self.settings = "" if self.processor is None else self.processor.settings
        self._known: dict[int, _Picture] = {}
        self._shapes: dict[tuple[str, int, int], _Shape] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def example(self, place: str, record: Any, parse: Callable[[Any], Example]) -> Example:
        """Returns `parse(record)`, with a tag in its messages for each image."""
        if self.processor is None:
            return parse(record)
        count = itertools.count()
        at = place if isinstance(place, Place) else Place(place)
        tagged = tags.with_tags(record, lambda x: self._add(at, next(count), x))
        example = parse(tagged.record)
        filled = [tags.with_the_column(x, tagged) for x in example.conversations]
        if len({tuple(tags.numbers_in(x.messages)) for x in filled}) > 1:
            raise ValueError(f"Its two answers follow different images. Mend it, or {USE_CONVERT}.")
        return example._replace(conversations=filled)

    def _add(self, place: Place, index: int, given: Any) -> int:
        """Decodes a picture, which shows that it is whole. Then keeps only a way to read it."""
        found = pixels.located(given, place.folder)
        name = str(found) if isinstance(found, Path) else ""
        stored = _contents_of(found)
        number = _number_of(stored)
        if number in self._known:
            return number
        image = _decoded(stored, name)
        read: Callable[[], Any]
        if isinstance(found, Path):
            read = functools.partial(Path, found.absolute())
        elif place.again is not None:
            read = functools.partial(_read_again, place, index)
        else:
            if not isinstance(stored, bytes):
                image.save(buffer := io.BytesIO(), "PNG", compress_level=1, exif=b"")
                stored = buffer.getvalue()
            read = self._spool.add(stored)
        may_change = isinstance(found, Path) or place.again is not None
        self._known[number] = _Picture(str(place), self._shape_of(*image.size), read, may_change)
        return number

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def set_aside(self, place: str, record: Any) -> Located:
        """Returns a way to get a record back that does not hold its pictures in memory."""
        at = place if isinstance(place, Place) else Place(place)
        given = _given_in(record) if self else []
        if all(isinstance(pixels.located(x, at.folder), Path) for x in given):
            return Located(place, record)
        if at.again is not None:
            return Located(at, None)
        # Other columns may hold any object, which must stay the very one that was given.
        heavy, rest = tags.columns_with_images(record)
        read = self._spool.add(zlib.compress(pickle.dumps(heavy), level=1))

        def again() -> Any:
            heavy = pickle.loads(zlib.decompress(read()))
            return heavy if rest is None else rest | heavy

        (anew := Place(at)).folder, anew.again = at.folder, again
        return Located(anew, None)

    def _shape_of(self, width: int, height: int) -> _Shape:
        try:
            written = self.processor.written(height, width)
        except ValueError as error:
            raise ValueError(
                f"The model takes no image of {width} by {height} pixels ({error}). Crop or pad it."
            ) from None
        if written not in self._shapes:
            [(_, ids)] = self._template.encoder.encode([written.text], [False])
            self._shapes[written] = _Shape(ids.astype(np.int64), written.rows, written.columns)
        return self._shapes[written]

    def expanded(self, numbers: list[int], row: Row) -> Row:
        """Replaces each image token of the template's by the tokens of the next of these."""
        if not numbers:
            return row
        id_, tokens = self.processor.image_id, list[np.ndarray]()
        sizes, start = np.ones(len(row.mask), int), 0
        for place, number in zip(np.flatnonzero(row.tokens == id_).tolist(), numbers, strict=False):
            ids = self._known[number].shape.ids
            tokens += row.tokens[start:place], np.where(ids == id_, number, ids)
            start, sizes[place] = place + 1, len(ids)
        return Row(np.concatenate([*tokens, row.tokens[start:]]), row.mask.repeat(sizes))

    def ids(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the ids that a model is given for these tokens."""
        if tokens.dtype == np.int32:
            return tokens
        return np.where(are_pictures(tokens), self.processor.image_id, tokens).astype(np.int32)

    def _in(self, tokens: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Returns the number and the places of each picture in a row."""
        places, found = np.flatnonzero(are_pictures(tokens)), []
        while len(places):
            shape = self._known[number := int(tokens[places[0]])].shape
            own, places = np.split(places, [shape.rows * shape.columns])
            found.append((number, own))
        return found

    def count(self, tokens: np.ndarray) -> int:
        return len(self._in(tokens))

    def positions_saved(self, tokens: np.ndarray) -> int:
        """Returns how many fewer positions than tokens a row takes."""
        if not (self and self.processor.kind.has_short_positions):
            return 0
        shapes = (self._known[number].shape for number, _ in self._in(tokens))
        return sum(x.rows * x.columns - max(x.rows, x.columns) for x in shapes)

    def blank(self, rows: int, columns: int) -> Images:
        embeddings = np.zeros((rows, columns, self.processor.width), self.processor.dtype)
        return Images(embeddings, np.full((rows, columns, 2), -1, np.int32))

    def images(self, tokens: np.ndarray) -> Images:
        """Reads and encodes the pictures in rows of tokens, each once."""
        if self.processor.settings != self.settings:
            raise ValueError(
                "The processor's settings have changed since these examples were read, so the "
                "model would be tuned with one size of image and exported with the other. Make "
                "the batches again."
            )
        images, found = self.blank(*tokens.shape), list(map(self._in, tokens))
        wanted = {x: functools.partial(self._pixels, x) for row in found for x, _ in row}
        embeddings = self.processor.embeddings(wanted)
        for row, (number, places) in ((i, x) for i, own in enumerate(found) for x in own):
            shape = self._known[number].shape
            images.embeddings[row, places] = embeddings[number]
            images.cells[row, places] = np.indices((shape.rows, shape.columns)).reshape(2, -1).T
        return images

    def _pixels(self, number: int) -> Any:
        place, _, read, may_change = self._known[number]
        with naming(place):
            stored = _contents_of(read())
            if may_change and _number_of(stored) != number:
                raise ValueError(
                    "Its image has changed since the data was read. Put it back, or start a new "
                    "run. Give a random transform as convert=, which is called only once."
                )
            return _decoded(stored)

    def in_batch(self, batch: dict[str, Any], *, encodes: bool = True) -> dict[str, Any]:
        """Returns a batch as a model takes it, with ids for the numbers, and with "images"."""
        if not self:
            return batch
        tokens = batch[name := "prompt" if "prompt" in batch else "tokens"]
        images = self.images(tokens) if encodes else self.blank(*tokens.shape)
        return batch | {name: self.ids(tokens), IMAGES: images}

    def decoded(self, tokens: np.ndarray) -> str:
        """Returns a row's text, with each run of image tokens counted and not written out."""
        decode, is_in = self._template.encoder.decode, are_pictures(tokens)
        if not is_in.any():
            return decode(tokens)
        return "".join(
            f"[{len(run)} x {self._template.image_token}]" if are_pictures(run[0]) else decode(run)
            for run in np.split(tokens, np.flatnonzero(np.diff(is_in)) + 1)
        )


def _contents_of(found: Any) -> Any:
    """Returns a file's bytes, or else the pixels."""
    if isinstance(found, Path):
        return pixels.contents_of(found)
    return found if isinstance(found, bytes) else pixels.upright_rgb(found)


def _decoded(stored: Any, name: str = "") -> Any:
    """Returns the pixels of what `_contents_of` gave."""
    return pixels.upright_rgb(stored, name) if isinstance(stored, bytes) else stored


def _number_of(stored: Any) -> int:
    contents = stored if isinstance(stored, bytes) else b"%d" % stored.width + stored.tobytes()
    return _FIRST_NUMBER | int.from_bytes(hashlib.sha1(contents).digest()[:8]) >> 2


def _given_in(record: Any) -> list[Any]:
    """Returns a record's images, as it names them."""
    given: list[Any] = []
    tags.with_tags(record, lambda x: given.append(x) or 1)  # type: ignore[func-returns-value]
    return given


def _read_again(place: Place, index: int) -> Any:
    return pixels.located(_given_in(place.again())[index], place.folder)  # type: ignore[misc]
