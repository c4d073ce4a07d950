"""A request's body as the parts of a row. Fields stay bytes, which a web framework's form parser would decode."""

from collections import Counter
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ...errors import BadRequest
from ...transport.wire import Part

MAX_FIELDS = 1000


def media_type_of(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def parts_of(content_type: str, body: bytes) -> list[Part]:
    media_type = media_type_of(content_type)
    if media_type == "multipart/form-data":
        return _multipart(parse_options_header(content_type)[1].get(b"boundary", b""), body)
    if media_type == "application/x-www-form-urlencoded":
        return _url_encoded(body)
    return [("body", media_type, body)]


def check_names(parts: list[Part]) -> None:
    """A row has one value for each name, so all but the last would be lost."""
    for name, count in Counter(name for name, _, _ in parts).most_common(1):
        if count > 1:
            raise BadRequest(f"The field {name[:100]!r} came {count} times. Give each value a name of its own.")


def _url_encoded(body: bytes) -> list[Part]:
    # `curl -d` gives this type to whatever it sends.
    first_name, has_value, _ = body[:256].partition(b"=")
    if body and not (
        has_value and first_name.isascii() and first_name[:1] not in b"{[" and first_name.decode().isprintable()
    ):
        return [("body", "", body)]
    try:
        fields = parse_qsl(body.decode("latin-1"), True, encoding="latin-1", max_num_fields=MAX_FIELDS)
    except ValueError:
        raise BadRequest(f"A form has at most {MAX_FIELDS} fields. If this is no form, set Content-Type.") from None
    return [(name.encode("latin-1").decode(errors="replace"), "", value.encode("latin-1")) for name, value in fields]


def _multipart(boundary: bytes, body: bytes) -> list[Part]:
    parts: list[Part] = []
    name, value, data, ends = bytearray(), bytearray(), bytearray(), []
    headers: dict[bytes, bytes] = {}

    def end_header() -> None:
        headers[bytes(name).lower()] = bytes(value)
        del name[:], value[:]

    def end_part() -> None:
        _, options = parse_options_header(headers.get(b"content-disposition"))
        media_type, _ = parse_options_header(headers.get(b"content-type", b"application/octet-stream"))
        key = options.get(b"name", b"").decode(errors="replace")
        parts.append((key, media_type.decode("latin-1").lower() if b"filename" in options else "", bytes(data)))
        headers.clear()
        data.clear()
        if len(parts) > MAX_FIELDS:
            raise BadRequest(f"A form has at most {MAX_FIELDS} fields.")

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda source, start, end: name.extend(source[start:end]),
                "on_header_value": lambda source, start, end: value.extend(source[start:end]),
                "on_part_data": lambda source, start, end: data.extend(source[start:end]),
                "on_header_end": end_header,
                "on_part_end": end_part,
                "on_end": lambda: ends.append(True),
            },
        )
        parser.write(body)
    except FormParserError as error:
        raise BadRequest(f"The multipart body is malformed: {error}") from None
    if not ends:
        raise BadRequest("The multipart body lacks its closing boundary.")
    return parts
