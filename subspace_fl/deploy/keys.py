"""Certificates for the server and key pairs for the nodes."""

import datetime
import ipaddress
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY = "subspace-fl authority"
AUTHORITY_DAYS, SERVER_DAYS = 30 * 365, 730


def authority() -> tuple[bytes, bytes]:
    """(certificate, key). Nodes trust it for this one server, and for nothing else."""
    key = _new_key()
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    extensions = x509.BasicConstraints(True, 0), signs_certificates
    return _certify(AUTHORITY, key, key, AUTHORITY_DAYS, *extensions), _pem(key)


def server_certificate(
    host: str, authority_key: bytes, own_key: bytes = b""
) -> tuple[bytes, bytes]:
    """(certificate, key), for a new key unless there is one."""
    key = serialization.load_pem_private_key(own_key, None) if own_key else _new_key()
    addresses = [_address(name) for name in dict.fromkeys((host, "localhost", "127.0.0.1"))]
    extensions = (
        x509.BasicConstraints(False, None),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.SubjectAlternativeName(addresses),
    )
    signer = serialization.load_pem_private_key(authority_key, None)
    return _certify("subspace-fl server", key, signer, SERVER_DAYS, *extensions), _pem(key)


def node_keys() -> tuple[bytes, bytes]:
    """(private, public), in the OpenSSH form that Flower reads."""
    key = _new_key()
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    )


def _certify(name: str, key: Any, signer: Any, days: int, *extensions: x509.ExtensionType) -> bytes:
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=_name(AUTHORITY),
        subject_name=_name(name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # clocks differ
        not_valid_after=now + datetime.timedelta(days),
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)


def _pem(key: Any) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
