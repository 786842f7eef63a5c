import dataclasses
import json

import pytest

from parmod.stores import DataStore, DataStoreParameters


@pytest.fixture
def trainer(store_url):
    store = DataStore(store_url(), lease_seconds=1.5)
    store.deploy()
    yield store
    store.undeploy()


@pytest.fixture
def reader(trainer):
    return DataStore(DataStoreParameters(**json.loads(json.dumps(dataclasses.asdict(trainer.parameters)))))
