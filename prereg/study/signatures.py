"""SSH signatures on locks and on the journal's head, made and verified by `ssh-keygen -Y`."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.errors import InputError
from ledgers.errors import RecordError
from ledgers.paths import HEAD_SIGNATURE, get_signature_path
from prereg.study.history import History, StrPath

# The namespace keeps a signature that was made for another purpose from verifying here.
NAMESPACE = "prereg-audit"
MAX_SIGNATURE_BYTES = 2**16


@dataclass(frozen=True)
class Signers:
    """The principal who signed each lock, by digest, and the head. None means unsigned."""

    locks: dict[str, str | None]
    head: str | None


def sign_digest(key_file: StrPath, digest: str) -> bytes:
    """Sign the ASCII text of `digest` with the SSH key in `key_file`.

    Raises:
        InputError: ssh-keygen is not installed, or cannot sign with `key_file`.
    """
    process = _run_ssh_keygen(
        ["sign", "-n", NAMESPACE, "-f", str(Path(key_file).absolute())], digest
    )
    if process.returncode:
        raise InputError(
            f"--sign: ssh-keygen cannot sign with {key_file}: {process.stderr.strip()} "
            "Pass a private key, or the public key of one that ssh-agent holds."
        )
    return process.stdout.encode("ascii")


def verify_signatures(history: History, allowed_signers: Path) -> Signers:
    """Verify each signature in `history` against the OpenSSH file `allowed_signers`.

    Raises:
        RecordError: a signature is invalid, or its key is not in `allowed_signers`.
        InputError: ssh-keygen is not installed.
    """
    record = history.record

    def find_signer(name: str, signature: bytes | None, digest: str) -> str | None:
        if signature is None:
            return None
        with TemporaryDirectory() as directory:
            signature_file = Path(directory, "signature")
            signature_file.write_bytes(signature[:MAX_SIGNATURE_BYTES])
            files = ["-f", str(allowed_signers.absolute()), "-s", str(signature_file)]
            # The output is empty unless the signature parses and its key is listed.
            principals = _run_ssh_keygen(["find-principals", *files], "").stdout.splitlines()
            for principal in principals:
                arguments = ["verify", "-n", NAMESPACE, "-I", principal, *files]
                if _run_ssh_keygen(arguments, digest).returncode == 0:
                    return principal
        if principals:
            raise RecordError(f"{name} is not {principals[0]}'s signature on {digest[:12]}.")
        raise RecordError(f"{name} is not signed by any key in {allowed_signers.name}.")

    locks = {}
    for version in history.locks:
        name = get_signature_path(version.digest)
        signature = record.read(name, MAX_SIGNATURE_BYTES) if name in record.files else None
        locks[version.digest] = find_signer(name, signature, version.digest)
    head_signature = record.storage.read_sidecar(HEAD_SIGNATURE)
    return Signers(locks, find_signer(HEAD_SIGNATURE, head_signature, record.head or ""))


def _run_ssh_keygen(arguments: list[str], message: str) -> subprocess.CompletedProcess[str]:
    if (program := shutil.which("ssh-keygen")) is None:
        raise InputError("Signatures need ssh-keygen on the PATH. Install the OpenSSH client.")
    command = [program, "-Y", *arguments]
    return subprocess.run(command, input=message, capture_output=True, text=True, errors="replace")
