"""Chooses each weight's dtype for `ModelFolder`. A cast spares what a model needs in float32."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import prod

from dcp_inspect.export.exported_tensor import cast_dtype
from dcp_inspect.export.hugging_face.architecture import Architecture
from dcp_inspect.export.hugging_face.base_folder import (
    HALF_FLOATS,
    PLAIN_FLOATS,
    BaseFolder,
    TensorSpec,
)
from dcp_inspect.formats.dtypes import item_size


class Precision:
    """`cast` is the dtype that the user asked for. `is_quantized` is about the exported weights."""

    def __init__(
        self, cast: str | None, base: BaseFolder, model: Architecture | None, is_quantized: bool
    ) -> None:
        self._cast, self._is_quantized = cast, is_quantized
        self._in_float32: set[str] = set()
        self.is_blind = False
        """Whether the cast loses precision, and nothing could say which weights to spare."""
        if cast is None or item_size(cast) >= item_size("float32"):
            return
        # Where most of a base is narrow, what it has in float32 is so on purpose.
        base_shows_it = is_quantized or _main_dtype(base.tensors.values()) in HALF_FLOATS
        evidence = list(base.tensors.items()) if base_shows_it else []
        if model and cast in HALF_FLOATS:
            evidence += model.saved_weights.items()
        self._in_float32 = {name for name, spec in evidence if spec.dtype == "float32"}
        self.is_blind = model is None and not base_shows_it

    def dtype(self, name: str, stored: str) -> str:
        """Of the weight with this name on disk."""
        if self._is_quantized and stored not in PLAIN_FLOATS:
            return stored
        return cast_dtype(stored, "float32" if name in self._in_float32 else self._cast)

    def configured_dtype(self, tensors: Iterable[TensorSpec]) -> str | None:
        """What config.json should say of these exported tensors. None leaves the base's."""
        if self._cast in PLAIN_FLOATS:
            return self._cast
        return None if self._is_quantized else _main_dtype(tensors)


def _main_dtype(tensors: Iterable[TensorSpec]) -> str | None:
    """The plain floating dtype that most values have."""
    counts = Counter[str]()
    for shape, dtype in tensors:
        if dtype in PLAIN_FLOATS:
            counts[dtype] += prod(shape)
    return counts.most_common(1)[0][0] if counts else None
