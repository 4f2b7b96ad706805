"""Images for tests, and the arguments that make the faulty server's ``result`` tool return them."""

import base64
import io
import json

from PIL import Image


def picture(shade=0, kind="PNG", size=(4, 4), **options):
    file = io.BytesIO()
    Image.new("L", size, shade).save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def showing(data, mime_type="image/png"):
    """Split in two, so that the image is whole in a request only where it is sent as one."""
    return {"result": {"content": [{"type": "image", "mimeType": mime_type, "data": f"{data[:8]}\n{data[8:]}"}]}}


def times_sent(data, request):
    text = json.dumps(request)
    return max(text.count(data), text.count(data.replace("+", "-").replace("/", "_")))  # Gemini's alphabet


def pdf(*pages):
    """A PDF with one line of text on each page."""
    from pypdf import PdfWriter
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def named(**items):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in items.items()})

    writer, file = PdfWriter(), io.BytesIO()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(600, 800), StreamObject()
        content.set_data(f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.update(named(Resources=named(Font=named(F=font))))
        page.replace_contents(content)
    writer.write(file)
    return file.getvalue()
