"""SSL contexts, rebuilt from what can be read of them. The copy never trusts more than the original does."""

import logging
from typing import Any

from resilient_loader.compat import openssl
from resilient_loader.errors import ResourceError
from resilient_loader.reporting import log
from resilient_loader.resources.adapters.base import Adapter, Reduction, with_state

# They are set in this order, because `verify_mode` cannot become CERT_NONE while `check_hostname` is on.
_SETTINGS = (
    "check_hostname",
    "verify_mode",
    "verify_flags",
    "options",
    "minimum_version",
    "maximum_version",
    "hostname_checks_common_name",
    "post_handshake_auth",
)


def _refuse_client_certificate(context: Any) -> None:
    try:
        has_certificate = openssl.has_certificate(context)
    except openssl.UnknownLayoutError:
        raise ResourceError("it may have a client certificate, which this version of Python does not show") from None
    if has_certificate:
        raise ResourceError("its client certificate and key cannot be read back")
    if has_certificate is None:
        log("an SSL context goes to the workers without its client certificate, if it has one", logging.INFO)


def _describe(context: Any) -> tuple[Any, ...]:
    store = context.cert_store_stats()
    if store["crl"] or store["x509"] > store["x509_ca"]:
        raise ResourceError("its revocation lists or pinned certificates cannot be read back")
    _refuse_client_certificate(context)
    ciphers = [cipher["name"] for cipher in context.get_ciphers() if cipher["protocol"] != "TLSv1.3"]
    return (
        {name: int(getattr(context, name)) for name in _SETTINGS},  # Python 3.10 cannot pickle combined flags
        ":".join([*ciphers, f"@SECLEVEL={context.security_level}"]),
        b"".join(context.get_ca_certs(binary_form=True)),
    )


def _configure(context: Any, description: tuple[Any, ...]) -> None:
    settings, ciphers, authorities = description
    for name, value in settings.items():
        if getattr(context, name) != value:
            setattr(context, name, value)
    context.set_ciphers(ciphers)
    if authorities:
        context.load_verify_locations(cadata=authorities)


def _reduce_context(context: Any) -> Reduction:
    return with_state(_new_context, (type(context), context.protocol, _describe(context)), dict(vars(context)))


def _new_context(cls: Any, protocol: Any, description: tuple[Any, ...]) -> object:
    import ssl

    context = ssl.SSLContext.__new__(cls, protocol)
    _configure(context, description)
    return context


def _reduce_truststore(context: Any) -> Reduction:
    return type(context), (context.protocol,), _describe(context._ctx), None, None, _configure_truststore


def _configure_truststore(context: Any, description: tuple[Any, ...]) -> None:
    _configure(context._ctx, description)


ADAPTERS = (
    Adapter("ssl", "SSLContext", reduce=_reduce_context),
    Adapter("truststore", "SSLContext", parts=lambda context: [context._ctx_lock], reduce=_reduce_truststore),
)
