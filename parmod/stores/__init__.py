"""Stores move policies, experience, checkpoints and artifacts between machines. They know only bytes and arrays."""

from parmod.stores.data_store import DataStore
from parmod.stores.deadlines import StoreError
from parmod.stores.lease import LeaseLostError, SyncFiles
from parmod.stores.mirror import Mirror
from parmod.stores.parameters import DataStoreParameters

__all__ = ["DataStore", "DataStoreParameters", "LeaseLostError", "Mirror", "StoreError", "SyncFiles"]
