import itertools

import pytest

from tests.serving.harness import archive, serving_store


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    with serving_store(folder) as client:
        yield folder, client


@pytest.fixture
def client(shared_server):
    """A server without models, which the test may change."""
    client = shared_server[1]
    yield client
    for model in client.management.get("/models").json()["models"]:
        name, default = model["modelName"], client.describe(model["modelName"])["modelVersion"]
        versions = [each["modelVersion"] for each in client.management.get(f"/models/{name}/all").json()]
        for version in sorted(versions, key=lambda version: version == default):
            client.management.delete(f"/models/{name}/{version}").raise_for_status()


@pytest.fixture
def deploy(shared_server, client):
    """Archives and registers a model, by default the probe."""
    numbers = itertools.count()

    def deploy(name="probe", expect=200, **options):
        response = client.register(archive(shared_server[0], name, file=f"{name}-{next(numbers)}.mar", **options))
        assert response.status_code == expect, response.text
        return response

    return deploy
