import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def self_signed(folder, address="127.0.0.1"):
    """A certificate that is its own authority, as `openssl req -x509` makes one, and a server's context with it."""
    key, name, now = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=lab"), datetime.now(UTC)
    span = now - timedelta(days=1), now + timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *span)
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    if address:
        draft = draft.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), critical=False)
    certificate, key_file = folder / "certificate.pem", folder / "key.pem"
    certificate.write_bytes(draft.sign(key, None).public_bytes(Encoding.PEM))
    key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key_file)
    return certificate, context
