"""What gateways, proxies and captive portals send in a store's place, under a good status."""

from benchmarks.meddler import Reply

PAGE = b"<html><body>Down for maintenance</body></html>"  # Well-formed XML, too.
HTML = ("Content-Type", "text/html; charset=utf-8")
_STATIC = [HTML, ("ETag", '"65f1c2ab-2e"'), ("Last-Modified", "Wed, 13 Mar 2024 15:13:47 GMT")]

STAND_INS = {
    "empty": Reply(200, []),
    "page": Reply(200, [HTML], PAGE),
    "static page": Reply(200, [*_STATIC, ("X-Amz-Cf-Id", "edge")], b"<!DOCTYPE html>\n" + PAGE),
    "range of a page": Reply(206, [*_STATIC, ("Content-Range", "bytes 0-45/46")], PAGE),
    "empty with an ETag": Reply(200, [("ETag", 'W/"0-2jmj7l5rSw0yVb"')]),
    "JSON": Reply(200, [("Content-Type", "application/json")], b'{"status": "maintenance"}'),
}


def answer_with(reply):
    def action(exchange):
        exchange.receive()
        exchange.answer(reply)

    return action
