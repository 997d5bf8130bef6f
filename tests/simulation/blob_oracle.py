"""The oracle of blobs: each returns only to its namespace, and drains and clears wait for them."""

from simulation.audit import Auditor

from kvtier.runtime import operations as ops
from kvtier.runtime.core.jobs import BLOBS, Kind


class BlobOracle(Auditor):
    def __init__(self, **options):
        self._expected = {}  # by the id of each `GetBlob`, the only data that it may give
        self._awaited = {}  # by the id of each drain, the writes of blobs that were under way at its start
        self._of_earlier_stores = set()
        super().__init__(**options)

    def _blob_jobs(self):
        return [order for order in self.errands.values() if order.kind in BLOBS]

    def send(self, command, *client):
        if type(command) is ops.GetBlob:
            salt = command.namespace.tenant or command.namespace.salt
            self._expected[command.id] = repr((salt, self.model)).encode()
        elif isinstance(command, ops.Drain):
            self._awaited[command.id] = [job for job in self._blob_jobs() if job.kind is Kind.PUT_BLOB]
        super().send(command, *client)

    def on_answer(self, done):
        if done.id in self._expected:
            assert done.value in (None, self._expected.pop(done.id)), "a wrong blob was served"
        for job in self._awaited.pop(done.id, ()):
            assert done.error or job.cancelled or job.id not in self.errands, "a drain ended before a blob"
        super().on_answer(done)

    def check_blobs_have_ended(self, tenants=None):
        """At a clear of these tenants, or of everything."""
        for job in self._blob_jobs():
            if tenants is None or (job.tenant and job.tenant.name in tenants):
                assert job.id in self._of_earlier_stores, "a blob could come back after a clear"

    def on_errand(self, order):
        if order.kind is Kind.SWAP:
            self._of_earlier_stores = {job.id for job in self._blob_jobs()}
        elif order.kind is Kind.CLEAR:
            self.check_blobs_have_ended()
        super().on_errand(order)
