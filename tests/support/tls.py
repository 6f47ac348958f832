"""TLS for the tests' own servers."""

import ssl

import trustme


def server_context(ca_file):
    """For loopback, under a new CA, which it writes to `ca_file`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    return context
