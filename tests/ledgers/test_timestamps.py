import hashlib
import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from ledgers import timestamps
from ledgers.timestamps import TimestampError, request_timestamp, verify_timestamp
from tests.support.timestamp_authority import serve_replies, start_timestamp_authority

DIGEST, OTHER = "ab" * 32, "cd" * 32
IMPRINTS = [hashlib.sha256(digest.encode()).digest() for digest in (DIGEST, OTHER)]


@pytest.fixture(scope="module")
def token_and_root():
    """A token and its root. The authority has stopped, so every check is offline."""
    with start_timestamp_authority() as (url, root):
        return request_timestamp(url, DIGEST), root.read_bytes()


@pytest.fixture(scope="module")
def other_root():
    with start_timestamp_authority() as authority:
        return authority.root.read_bytes()


def add_secrets(url):
    return url.replace("//", "//ann:s%40cret@") + "/s3cret?key=s3cret"


def get_error_message(url, digest=DIGEST):
    with pytest.raises(TimestampError) as caught:
        request_timestamp(url, digest)
    assert "cret" not in str(caught.value)
    return str(caught.value)


def test_a_token_gives_its_time(token_and_root, other_root):
    token, root = token_and_root
    time = verify_timestamp(token, DIGEST, other_root + root)
    assert timedelta(0) <= datetime.now(UTC) - time < timedelta(minutes=10)


def test_openssl_checks_a_token_too(token_and_root, tmp_path):
    for name, content in zip(
        ("token", "root", "digest"), (*token_and_root, DIGEST.encode()), strict=True
    ):
        (tmp_path / name).write_bytes(content)
    command = "openssl ts -verify -in token -data digest -CAfile root"
    assert subprocess.run(command.split(), cwd=tmp_path, capture_output=True).returncode == 0


def test_another_digest_or_root_is_invalid(token_and_root, other_root):
    token, root = token_and_root
    with pytest.raises(TimestampError, match="Mismatch between messages"):
        verify_timestamp(token, OTHER, root)
    with pytest.raises(TimestampError, match="verifying certificates"):
        verify_timestamp(token, DIGEST, other_root)
    with pytest.raises(TimestampError, match="no PEM certificate"):
        verify_timestamp(token, DIGEST, b"root")


def test_a_token_cannot_be_moved_to_another_digest(token_and_root):
    token, root = token_and_root
    with pytest.raises(TimestampError, match="does not hold"):
        verify_timestamp(token.replace(*IMPRINTS), OTHER, root)


def test_no_changed_byte_moves_the_time_or_crashes(token_and_root):
    token, root = token_and_root
    time, refused_count = verify_timestamp(token, DIGEST, root), 0
    for offset in range(len(token)):
        changed = token[:offset] + bytes([token[offset] ^ 1]) + token[offset + 1 :]
        try:
            assert verify_timestamp(changed, DIGEST, root) == time
        except TimestampError:
            refused_count += 1
    assert (
        refused_count > len(token) / 2
    )  # The rest is mostly the enclosed root, which is not trusted.


def test_an_authority_that_is_unreachable_or_times_out(monkeypatch):
    monkeypatch.setattr(timestamps, "TIMEOUT_SECONDS", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{port.getsockname()[1]}"
        assert f"at {host} gave no answer" in get_error_message(add_secrets(f"http://{host}"))
        assert "InvalidURL" in get_error_message(f"http://{host}/s3cret key")
        port.listen()
        assert "timed out" in get_error_message(add_secrets(f"http://{host}"))


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<html>", "not a timestamp"),
        (200, b"", "not a timestamp"),
        (200, bytes(timestamps.MAX_REPLY_BYTES + 1), "too large"),
        (200, bytes.fromhex("30053003020102"), "did not grant the request (REJECTION)"),
        (200, bytes.fromhex("30053003020100"), "not a timestamp"),
        (503, b"", "HTTP status 503"),
        (302, b"", "HTTP status 302"),
    ],
    ids=["garbage", "empty", "large", "rejected", "granted without a token", "error", "redirect"],
)
def test_an_authority_that_sends_an_invalid_reply(status, body, message):
    with serve_replies(lambda *_: (status, body)) as url:
        assert message in get_error_message(add_secrets(url))


def test_an_old_reply_is_not_accepted(token_and_root):
    with serve_replies(lambda *_: (200, token_and_root[0])) as url:
        assert "nonce differs" in get_error_message(url)


def test_a_timestamp_on_another_digest_is_not_accepted():
    with start_timestamp_authority(lambda query: query.replace(*IMPRINTS)) as authority:
        assert "stamped another digest" in get_error_message(authority.url)


def test_a_timestamp_without_its_certificate_is_not_accepted():
    def remove_certificate_request(query):
        return bytes([query[0], query[1] - 3]) + query[2:-3]

    with start_timestamp_authority(remove_certificate_request) as authority:
        assert "left out its certificate" in get_error_message(authority.url)


def test_credentials_in_the_url_are_sent():
    authorizations = []
    with serve_replies(
        lambda _, headers: (authorizations.append(headers["Authorization"]) or 401, b"")
    ) as url:
        get_error_message(add_secrets(url))
    assert authorizations == ["Basic YW5uOnNAY3JldA=="]


@pytest.mark.parametrize("url", ["file:///s3cret", "s3cret", "http://", "http://ann:s3cret/x"])
def test_only_http_urls_are_accepted(url):
    assert "looks like https://" in get_error_message(url)
