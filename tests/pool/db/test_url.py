import socket
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgeway.errors import ForgewayError
from forgeway.pool.db.database import open_database
from forgeway.pool.db.url import parse_url
from forgeway.up.ports import free_port


@given(st.text("ab1@/:?#&=[] ", min_size=1), st.sampled_from(["", "?sslmode=disable", "?application_name=a@b"]))
def test_a_password_may_hold_the_characters_of_a_url(password, query):
    url = parse_url(f"postgresql://me:{password}@db:5433/name{query}")
    assert (url.user, url.password, url.address, url.path) == ("me", password, "db:5433", "name")
    assert unquote(urlsplit(url.for_driver()).password) == password
    assert urlsplit(url.without_secrets()).password is None


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hid@den@{}/x",
        "postgresql://me:hid/den@{}/x",
        "postgresql://me:1?hid=den@{}/x",
        "postgresql://me@{}/x?password=hid@den",
        "postgresql://me:hidden",
        "postgresql://me:hid@den@{}/x?connect_timeout=soon",
        "mysql://me:hidden@{}/x",
        "host=127.0.0.1 password=hidden",
    ],
)
async def test_no_error_shows_any_part_of_a_password(url):
    with pytest.raises(ForgewayError, match="database_url") as caught:
        await open_database(url.format(f"127.0.0.1:{free_port()}"), "public")
    assert "hid" not in str(caught.value) and "den" not in str(caught.value)


async def test_libpqs_options_are_followed(database_url):
    options = (
        "connect_timeout=3&keepalives=1&keepalives_idle=7&keepalives_interval=2&keepalives_count=4&tcp_user_timeout=9000"
        "&channel_binding=prefer&gssencmode=disable&client_encoding=LATIN1&sslsni=1&sslcompression=0&hostaddr=127.0.0.1"
        "&fallback_application_name=other&application_name=mine&options=-c%20work_mem%3D7MB&load_balance_hosts=disable"
        "&target_session_attrs=read-write&sslrootcert="
    )
    database = await open_database(f"{database_url.replace('127.0.0.1', 'localhost')}&{options}", "public")
    async with database.session() as connection:
        found = await connection.fetchrow("SELECT current_setting('application_name'), current_setting('work_mem')")
        tcp = connection._transport.get_extra_info("socket")
        assert tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 7
    assert tuple(found) == ("mine", "7MB")


async def test_an_option_that_asks_for_a_protection_is_never_ignored(database_url):
    bound = parse_url("postgresql://db/x?sslmode=require&channel_binding=require")
    assert parse_qs(urlsplit(bound.for_driver()).query)["sslmode"] == ["verify-full"]
    for option in ("channel_binding=require", "gssencmode=require", "require_auth=scram-sha-256"):
        with pytest.raises(ForgewayError, match=option.partition("=")[0]):
            await open_database(f"{database_url}&{option}", "public")
