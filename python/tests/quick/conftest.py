import threading

import pytest
from stand_in import StandIn

from coppice import Coppice, _connection, _open_episodes, errors


@pytest.fixture
def server():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    _open_episodes.open_episodes.get().clear()
    errors._warned.clear()
    _connection._urls_that_answered.clear()


@pytest.fixture
def client(server):
    return Coppice(server.url, "key")
