"""The dashboard's key. Private.

It is derived from the admin key and only reads, so a link that ends up in a terminal's log cannot score or erase.
"""

import hmac


def viewer_key(admin_key: str) -> str:
    return "fw-viewer-" + hmac.new(admin_key.encode(), b"dashboard", "sha256").hexdigest()[:32]


def login_link(url: str, admin_key: str) -> str:
    """Browsers never send what follows the `#`, so the key stays out of proxies' logs."""
    return f"{url}/#key={viewer_key(admin_key)}"
