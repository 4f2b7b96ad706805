"""Which of a conversation's images go to its model, and where among the messages."""

import base64
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..settings.config import MCPConfig
from ..values.results import Content

Message = TypeVar("Message")

# The narrowest of the providers' limits. One image past them would fail this request and every later one.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MOST_BYTES = 3_750_000
_LONGEST_SIDE = 8000
_MOST_AMONG_THOUGHTS = 20  # Anthropic takes only smaller images in a request that has more

_SEEING = re.compile(
    r"gpt-(4o|4\.\d|4-turbo|[5-9])|\bo[1345]\b|claude-(?!2|instant|v[12])|gemini|nova-(2-)?(lite|pro|premier)"
    r"|vision|llava|pixtral|llama-?4|[-\d]vl\b"
)
_TEXT_ONLY = re.compile(r"o3-mini|-audio|-search-preview")
_MISTRAL = re.compile(r"[sx]tral", re.IGNORECASE)

PDF = "application/pdf"
BRIDGE = "I will look at what the tools returned."
"""An assistant's turn, for the providers that take no user's message straight after a tool's."""


@dataclass(frozen=True)
class Image:
    """Or a PDF, which travels in the same way but is never replaced by later ones."""

    tool: str
    mime_type: str
    base64: str = field(repr=False)
    max_images: int  # its server's setting
    is_forced: bool = False  # by its server's model_takes_images

    @property
    def caption(self) -> str:
        return f"The {'file' if self.mime_type == PDF else 'image'} that the tool {self.tool} returned:"

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


def usable_images(content: Iterable[Content], tool: str, config: MCPConfig) -> list[Image]:
    """A result's last images that every provider takes. The others stay placeholders in its text."""
    found: list[Image] = []
    most, is_forced = config.max_images * (config.model_takes_images is not False), bool(config.model_takes_images)
    for block in reversed(list(content)):
        is_image = block.type == "image" or (block.mime_type or "").startswith("image/")
        if len(found) < most and is_image and block.data and (mime_type := _true_type(block.data)):
            found.insert(0, Image(tool, mime_type, base64.b64encode(block.data).decode(), most, is_forced))
    return found


def takes_images(model: str, declared: bool | None = None) -> bool:
    """``declared`` is what the framework says of the model. Where it says nothing, the name decides."""
    name = model.lower()
    return not _TEXT_ONLY.search(name) and (bool(_SEEING.search(name)) if declared is None else declared)


class Illustrator(ABC, Generic[Message]):
    """Puts images into the messages of one request. A subclass knows its framework's messages."""

    def __init__(self, model: str, *, sees: bool) -> None:
        self._sees = sees
        self.needs_bridge = _MISTRAL.search(model) is not None

    @abstractmethod
    def role(self, message: Message) -> str: ...

    @abstractmethod
    def without_thoughts(self, message: Message) -> Message:
        """The very same message, if it has no signed thinking."""

    @abstractmethod
    def showing(self, images: list[Image]) -> Message:
        """A user's message."""

    @abstractmethod
    def saying(self, text: str) -> Message:
        """An assistant's message."""

    def illustrated(self, messages: Sequence[Message], images: Sequence[Sequence[Image]]) -> list[Message]:
        """The messages, with each one's latest images in a user's message after it.

        OpenAI's chat format takes no image in a tool's message, and nothing between the results of one turn.
        """
        shown: list[Message] = []
        waiting: list[Image] = []
        for index, (message, group) in enumerate(self.thinned(messages, images), 1):
            shown.append(message)
            waiting += group
            if waiting and not (index < len(messages) and self.role(messages[index]) == "tool"):
                if self.needs_bridge and self.role(message) != "assistant":
                    shown.append(self.saying(BRIDGE))
                shown.append(self.showing(waiting))
                waiting = []
        return shown

    def thinned(
        self, messages: Sequence[Message], images: Sequence[Sequence[Image]]
    ) -> list[tuple[Message, list[Image]]]:
        """Each message with its images, less those that ``max_images`` later ones have replaced.

        Anthropic signs a thought together with all that came before it, and refuses it once that has changed. So after
        the first thought old images stay for as long as they can. When they must go, the thoughts so far go with them.
        """
        kept: list[tuple[int, Image]] = []
        has_thought, changed_at = False, 0
        for index, (message, group) in enumerate(zip(messages, images, strict=True)):
            has_thought = has_thought or self.without_thoughts(message) is not message
            kept += [(index, image) for image in group if image.mime_type != PDF and (self._sees or image.is_forced)]
            if len(kept) > (_MOST_AMONG_THOUGHTS if has_thought else 0):
                latest = [each for later, each in enumerate(reversed(kept)) if later < each[1].max_images][::-1]
                kept, changed_at = latest, index if len(latest) < len(kept) else changed_at
        groups = [[image for image in group if image.mime_type == PDF] for group in images]
        for index, image in kept:
            groups[index].append(image)
        return [(self.without_thoughts(m) if i < changed_at else m, groups[i]) for i, m in enumerate(messages)]


def _true_type(data: bytes) -> str | None:
    """By the bytes, since servers mislabel images and providers refuse those."""
    import PIL.Image  # here, since most programs never get an image

    if len(data) > _MOST_BYTES:
        return None
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if max(image.size) > _LONGEST_SIDE or getattr(image, "is_animated", False):
                return None
            image.load()  # a file that is cut short has a sound header
            return image.get_format_mimetype()
    except Exception:  # Pillow raises many kinds for a broken file
        return None
