"""The bytes of WARC records, also of such as no library would write."""

URL = "https://example.com/a"


def record(kind, block, **headers):
    block = block.encode() if isinstance(block, str) else block
    named = {"WARC_Type": kind, "WARC_Record_ID": "<urn:uuid:1>", "WARC_Date": "2026-01-02T03:04:05Z"}
    named |= {"WARC_Target_URI": URL, **headers, "Content_Length": len(block)}
    head = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in named.items())
    return f"WARC/1.1\r\n{head}\r\n".encode(errors="surrogateescape") + block + b"\r\n\r\n"


def response(body, *http, status="200 OK", kind="text/html", **headers):
    head = "".join(f"{line}\r\n" for line in (f"HTTP/1.1 {status}", f"Content-Type: {kind}", *http, ""))
    block = head.encode() + (body.encode() if isinstance(body, str) else body)
    return record("response", block, Content_Type="application/http; msgtype=response", **headers)


def conversion(text, **headers):
    return record("conversion", text, **{"Content_Type": "text/plain"} | headers)
