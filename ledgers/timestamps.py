"""Trusted timestamps (RFC 3161): an authority signs that a digest existed at a time.

The stamped message is the digest's own ASCII text. A token is the authority's whole reply, so
`openssl ts -verify -in TOKEN -data DIGEST_FILE -CAfile ROOT` checks it too.
"""

import base64
import time
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import SplitResult, unquote, urlsplit

from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    PKIStatus,
    TimeStampRequest,
    TimestampRequestBuilder,
    TimeStampResponse,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

TIMEOUT_SECONDS = 30.0
MAX_REPLY_BYTES = 1 << 20

# The reply's token, its content, the signed data, the certificates (RFC 3161 2.4.2, RFC 5652 5.1).
_PATH_TO_CERTIFICATES = (1, 1, 0, 3)


class TimestampError(Exception):
    """An authority returned no usable timestamp, or a token is invalid."""


def request_timestamp(url: str, digest: str) -> bytes:
    """Return a token for `digest` from the authority at `url`. The verifier decides on trust.

    Raises:
        TimestampError: if `url` is malformed, or the authority sends no valid reply.
    """
    address = _parse_url(url)
    request = TimestampRequestBuilder(
        digest.encode("ascii"), HashAlgorithm.SHA256, nonce=True, cert_req=True
    ).build()
    try:
        token = _send_query(address, request.as_bytes())
        _check_reply(token, request)
    except TimestampError as error:
        # A path or a query may hold a key just as the user part may, so only the host is named.
        raise TimestampError(
            f"The timestamp authority at {_get_host(address)} {error}. "
            "Try again, or name another authority."
        ) from None
    return token


def verify_timestamp(token: bytes, digest: str, trust_root: bytes) -> datetime:
    """Return the time at which an authority under the PEM `trust_root` signed `digest` in `token`.

    Raises:
        TimestampError: if `trust_root` has no certificate, or `token` is invalid.
    """
    try:
        roots = x509.load_pem_x509_certificates(trust_root)
    except ValueError:
        raise TimestampError(
            "The trust root holds no PEM certificate. Give the authority's root certificate."
        ) from None
    try:
        reply = _decode_reply(token)
        VerifierBuilder(roots=roots).build().verify_message(reply, digest.encode("ascii"))
        return reply.tst_info.gen_time.astimezone(UTC)
    except (ValueError, VerificationError, x509.InvalidVersion) as error:
        raise TimestampError(
            f"The timestamp does not hold for {digest} under this trust root: {error}."
        ) from None


def _parse_url(url: str) -> SplitResult:
    with suppress(ValueError):
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    raise TimestampError("A timestamp authority's URL looks like https://HOST[:PORT][/PATH].")


def _get_host(address: SplitResult) -> str:
    return address.netloc.rpartition("@")[2]


def _send_query(address: SplitResult, query: bytes) -> bytes:
    headers = {"Content-Type": "application/timestamp-query"}
    if address.username is not None:
        credentials = unquote(f"{address.username}:{address.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    url = address._replace(netloc=_get_host(address)).geturl()
    opener = urllib.request.build_opener(_NoRedirects)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    reply = b""
    try:
        with opener.open(
            urllib.request.Request(url, query, headers), None, TIMEOUT_SECONDS
        ) as body:
            while part := body.read1(MAX_REPLY_BYTES):
                reply += part
                if len(reply) > MAX_REPLY_BYTES:
                    raise TimestampError("sent a reply too large to be a timestamp")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
    except HTTPError as error:
        raise TimestampError(f"answered with HTTP status {error.code}") from None
    except OSError as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise TimestampError(f"gave no answer ({cause})") from None
    except (HTTPException, ValueError) as error:  # Their texts can quote the URL.
        raise TimestampError(f"could not be asked over HTTP ({type(error).__name__})") from None
    return reply


def _check_reply(token: bytes, request: TimeStampRequest) -> None:
    try:
        reply = _decode_reply(token)
        if reply.status != PKIStatus.GRANTED:
            raise TimestampError(f"did not grant the request ({PKIStatus(reply.status).name})")
        actual, expected = reply.tst_info.message_imprint, request.message_imprint
        if (actual.hash_algorithm, actual.message) != (expected.hash_algorithm, expected.message):
            raise TimestampError("stamped another digest")
        if reply.tst_info.nonce != request.nonce:
            raise TimestampError("answered another request: the nonce differs")
        if not reply.signed_data.certificates:
            raise TimestampError("left out its certificate, so nobody could check the timestamp")
    except ValueError:
        raise TimestampError("sent a reply that is not a timestamp") from None


def _decode_reply(token: bytes) -> TimeStampResponse:
    """Sort the enclosed certificates, whose order is not signed, and decode.

    OpenSSL lists them in chain order, which CMS allows and rfc3161-client refuses.
    """
    with suppress(IndexError):  # A refusal encloses none, and the decoder validates the rest.
        certificates = token
        for index in _PATH_TO_CERTIFICATES:
            certificates = _split_der_elements(certificates)[index]
        elements = _split_der_elements(certificates)
        token = token.replace(b"".join(elements), b"".join(sorted(elements)), 1)
    return decode_timestamp_response(token)


def _split_der_elements(value: bytes) -> list[bytes]:
    """Split a constructed DER value into the encodings of its elements."""

    def find_bounds(offset: int) -> tuple[int, int]:
        length = value[offset + 1]
        if length < 0x80:
            return offset + 2, offset + 2 + length
        start = offset + 2 + length - 0x80
        return start, start + int.from_bytes(value[offset + 2 : start])

    offset, end = find_bounds(0)
    elements = []
    while offset < end:
        elements.append(value[offset : find_bounds(offset)[1]])
        offset += len(elements[-1])
    return elements


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would drop the query, and could send the credentials to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
