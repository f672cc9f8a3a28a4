import logging

import pytest


@pytest.fixture(autouse=True)
def _as_users_write(default_promotion):
    pass


@pytest.fixture
def logged(caplog):
    """A function that gives the messages so far which start with a prefix."""
    caplog.set_level(logging.INFO, "broadax")
    return lambda prefix: [message for message in caplog.messages if message.startswith(prefix)]
