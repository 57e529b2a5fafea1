"""TLS from OpenSSL. `_core.Bundle.encrypt` takes the `cipher`, which `core/cipher.h` describes."""

cipher: object
version: str
