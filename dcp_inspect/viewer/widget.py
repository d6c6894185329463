"""What the widgets share: settings that are checked together, and requests from the browser."""

from __future__ import annotations

import json
import zlib
from base64 import b64encode
from collections.abc import Iterable, Mapping
from io import BytesIO
from threading import RLock
from typing import TYPE_CHECKING, Any, ClassVar

import anywidget
import traitlets

from dcp_inspect.display.page import Page
from dcp_inspect.errors import CheckpointError, LaunchError, UsageError
from dcp_inspect.viewer import asset
from dcp_inspect.wording import printable, quoted, some

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def packed(data: Any) -> bytes:
    """What kernel.js unpacks."""
    return zlib.compress(json.dumps(data, separators=(",", ":"), allow_nan=False).encode(), 3)


def setting() -> Any:
    """A trait that can be observed and linked. Assigning to it calls `select`."""
    return traitlets.Any(None, read_only=True)


class SettingsWidget(anywidget.AnyWidget):
    """The base of the viewer, the playground and a history's map.

    The browser never sets a trait. It sends a request, which `_answer` carries out, usually through
    `select`. That calls `_changed`, and syncs the traits that it gives. An error becomes a refusal.
    """

    _css = asset("viewer.css")
    _SETTINGS: ClassVar[tuple[str, ...]] = ()

    _refusal = traitlets.Unicode().tag(sync=True)

    def __init__(self, traits: Mapping[str, Any]) -> None:
        # Synced traits go to the constructor, so that the browser gets them with the first message.
        super().__init__(**{name: traits[name] for name in traits.keys() - self._SETTINGS})
        for name in self._SETTINGS:
            self.set_trait(name, traits[name])
        self._changing = RLock()  # JupyterLab can deliver clicks on a thread beside a running cell
        self._refused: set[str] = set()
        self.on_msg(self._on_request)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SETTINGS:
            self.select(**{name: value})
        else:
            super().__setattr__(name, value)

    def select(self, **changes: Any) -> None:
        """Make several `changes` to the settings at once. If one is refused, none is made.

        >>> viewer.select(key="model.embed.weight", shard=3)
        """
        unknown = [name for name in changes if name not in self._SETTINGS]
        if unknown:
            raise UsageError(f"There is no setting {some(unknown)}: use {some(self._SETTINGS, 9)}.")
        with self._changing:
            traits = self._changed(changes)
            # Leaving a box applies it, so the click that left it must not hide why it was refused.
            if not self._refused or self._refused & changes.keys():
                traits["_refusal"] = ""
            self._set_traits(traits)

    def _set_traits(self, traits: Mapping[str, Any]) -> None:
        """All at once, both for the browser and for observers."""
        with self.hold_sync(), self.hold_trait_notifications():
            for name, value in traits.items():
                self.set_trait(name, value)

    def _changed(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Check the changes, and give the new values of the traits."""
        raise NotImplementedError

    def _answer(self, action: str, details: dict[str, Any]) -> Any:
        """Do what the browser asks, and give the result as JSON data."""
        raise NotImplementedError

    def _page(self) -> Page:
        raise NotImplementedError

    def _figures(self) -> list[Figure]:
        raise NotImplementedError

    def _on_request(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        # An answer goes back whatever happens, since the browser waits for one.
        action, details = request["action"], request["details"]
        answer: dict[str, Any] = {"id": request["id"], "done": False}
        try:
            if action == "dismiss":
                self._refuse("")
            else:
                answer |= {"result": self._answer(action, details), "done": True}
        except (CheckpointError, LaunchError) as error:
            typed = details if action == "select" else {}
            texts = [quoted(value) for value in typed.values() if isinstance(value, str)]
            self._refuse(f"{texts[0]} was not applied. {error}" if texts else str(error), typed)
        except KeyboardInterrupt:
            self._refuse("This was interrupted, so it has no result.")
        except Exception as error:
            self._refuse(f"This failed with {error!r}. Jupyter's log has the details.")
            raise
        finally:
            self.send(answer)

    def _refuse(self, message: str, settings: Iterable[str] = ()) -> None:
        """The message stays until one of `settings`, or else any, is changed."""
        self._refusal, self._refused = printable(message, 2000), set(settings)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """With HTML for GitHub, nbviewer and other places where widgets cannot run."""
        bundle = super()._repr_mimebundle_(**options)
        if bundle:
            pictures = "".join(map(_picture, self._figures()))
            bundle[0]["text/html"] = f"<div>{pictures}{self._page().html()}</div>"
            bundle[0]["text/plain"] = repr(self)  # older widget releases cut it to 110 characters
        return bundle


def _picture(figure: Figure) -> str:
    """With a palette, which takes a third of the bytes: every saved notebook carries it."""
    from PIL import Image

    drawn, png = BytesIO(), BytesIO()
    figure.savefig(drawn, format="png", dpi=96, pil_kwargs={"compress_level": 0})
    Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(png, "png")
    source = f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
    return f'<img alt="The shards and the device mesh" style="max-width: 100%" src="{source}">'
