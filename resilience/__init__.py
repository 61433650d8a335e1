"""Temporal and PostgreSQL jobs that ride out infrastructure faults."""

from typing import TYPE_CHECKING

from resilience._internal.lazy import lazy_names

if TYPE_CHECKING:
    from resilience.attempts.giving_up import FailedWork
    from resilience.background.item import Item
    from resilience.background.queue import BackgroundQueue
    from resilience.errors import (
        InvalidInput,
        ItemCancelled,
        JobCancelled,
        JobConflict,
        JobFailed,
        JobNotFound,
        JobStalled,
        LockLost,
        LockTimeout,
        Permanent,
        QueueClosed,
        QueueFull,
        ResourceUnavailable,
        RetryLater,
        SettingsError,
        SetupError,
        Transient,
        WorkerLost,
    )
    from resilience.jobs.client.jobs import JobHandle, Jobs
    from resilience.jobs.client.map_handle import MapHandle, Outcome
    from resilience.jobs.client.sync_jobs import SyncJobHandle, SyncJobs, SyncMapHandle
    from resilience.jobs.context import JobContext
    from resilience.jobs.definition import job
    from resilience.jobs.scheduling.declaration import schedule
    from resilience.jobs.status import Failure, JobState, JobStatus, MapProgress, Progress
    from resilience.jobs.target import RawJson
    from resilience.jobs.workflows.bookmark import bookmark
    from resilience.jobs.workflows.children import run_job
    from resilience.policy.faults import is_transient
    from resilience.policy.policy import Policy
    from resilience.postgres.advisory import advisory_lock
    from resilience.postgres.database import AsyncDatabase, AsyncLock, Database, Lock
    from resilience.retry.decorator import resilient
    from resilience.retry.idempotency import idempotency_key
    from resilience.schedules.cron import Cron
    from resilience.settings import configure
    from resilience.worker.plugin import ResiliencePlugin
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "attempts.giving_up": "FailedWork",
            "jobs.workflows.children": "run_job",
            "background.queue": "BackgroundQueue",
            "errors": "InvalidInput JobCancelled JobConflict JobFailed JobNotFound JobStalled "
            "ItemCancelled QueueClosed QueueFull ResourceUnavailable RetryLater "
            "LockLost LockTimeout Permanent SettingsError SetupError Transient WorkerLost",
            "jobs.workflows.bookmark": "bookmark",
            "jobs.client.jobs": "JobHandle Jobs",
            "jobs.context": "JobContext",
            "jobs.definition": "job",
            "jobs.status": "Failure JobState JobStatus MapProgress Progress",
            "jobs.client.sync_jobs": "SyncJobHandle SyncJobs SyncMapHandle",
            "jobs.client.map_handle": "MapHandle Outcome",
            "jobs.target": "RawJson",
            "background.item": "Item",
            "policy.faults": "is_transient",
            "policy.policy": "Policy",
            "postgres.advisory": "advisory_lock",
            "postgres.database": "AsyncDatabase AsyncLock Database Lock",
            "retry.decorator": "resilient",
            "retry.idempotency": "idempotency_key",
            "schedules.cron": "Cron",
            "jobs.scheduling.declaration": "schedule",
            "settings": "configure",
            "worker.plugin": "ResiliencePlugin",
        },
    )

__all__ = [
    "AsyncDatabase",
    "AsyncLock",
    "BackgroundQueue",
    "Cron",
    "Database",
    "FailedWork",
    "Failure",
    "InvalidInput",
    "Item",
    "ItemCancelled",
    "JobCancelled",
    "JobConflict",
    "JobContext",
    "JobFailed",
    "JobHandle",
    "JobNotFound",
    "JobStalled",
    "JobState",
    "JobStatus",
    "Jobs",
    "Lock",
    "LockLost",
    "LockTimeout",
    "MapHandle",
    "MapProgress",
    "Outcome",
    "Permanent",
    "Policy",
    "Progress",
    "QueueClosed",
    "QueueFull",
    "RawJson",
    "ResiliencePlugin",
    "ResourceUnavailable",
    "RetryLater",
    "SettingsError",
    "SetupError",
    "SyncJobHandle",
    "SyncJobs",
    "SyncMapHandle",
    "Transient",
    "WorkerLost",
    "advisory_lock",
    "bookmark",
    "configure",
    "idempotency_key",
    "is_transient",
    "job",
    "resilient",
    "run_job",
    "schedule",
]
