"""A message's image and audio parts in the forms that the APIs take, whether ours or OpenAI's own."""

from typing import Any

from llm_users.clients.json_codec import Attachments
from llm_users.datatypes.messages import media_kind, media_parts, text_of
from llm_users.datatypes.request import Request
from llm_users.datatypes.untyped import WireObject


def audio_format(mime: str) -> str:
    subtype = mime.rpartition("/")[2].removeprefix("x-")
    return {"mpeg": "mp3", "wave": "wav"}.get(subtype, subtype)


def chat_part(part: Any, attachments: Attachments) -> Any:
    """In the form of OpenAI's chat."""
    if not isinstance(part, dict) or part.get("type") != "media":
        return part
    media = part["media"]
    if media.kind == "image":
        return {"type": "image_url", "image_url": {"url": attachments.data_url(media)}}
    audio = {"data": attachments.base64(media), "format": audio_format(media.mime)}
    return {"type": "input_audio", "input_audio": audio}


def image_url(part: WireObject) -> str:
    """The address of an image. For one of ours, that copies its data."""
    if media := part.get("media"):
        return f"data:{media.mime};base64,{media.base64.decode()}"
    image = part.get("image_url")
    return str(image.get("url") if isinstance(image, dict) else image)


def text_with_images(request: Request) -> str:
    """A raw prompt with its images in Markdown, as TGI takes them."""
    messages = request.messages or []
    if not any(media_parts(messages)):
        return request.as_text()
    if request.prompt:
        return "".join(map(_as_markdown, media_parts(messages))) + request.prompt
    contents = (said.get("content") for said in messages)
    texts = (each if isinstance(each, list) else [{"text": each or ""}] for each in contents)
    return "\n\n".join("\n".join(map(_as_markdown, parts)) for parts in texts)


def _as_markdown(part: WireObject) -> str:
    return f"![]({image_url(part)})" if media_kind(part) == "image" else text_of({"content": [part]})
