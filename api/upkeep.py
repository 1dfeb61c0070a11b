"""What every replica does in the background. Each step is safe to run on several at once."""

import logging
import time

from api.service import Service
from api.store.retention import DAY_S, delete_expired

_MAX_RETENTION_PERIOD_S = 600

logger = logging.getLogger(__name__)


def keep_up(service: Service) -> None:
    settings = service.settings
    retention_period_s = min(_MAX_RETENTION_PERIOD_S, (settings.retention_days or 1) * DAY_S / 10)
    next_retention = reachable_since = time.monotonic()
    while not service.stopping.wait(settings.heartbeat_s):
        try:
            service.jobs.recover("plan")
            # After an outage, workers that ran on through it get the time to report before they are given up.
            if time.monotonic() > reachable_since + settings.lease_s / 2:
                service.jobs.recover("run")
                service.runs.fail_hopeless()
            if time.monotonic() > next_retention:
                next_retention = time.monotonic() + retention_period_s
                delete_expired(service.database, service.plans, settings.retention_days)
        except Exception:
            logger.exception("Upkeep failed")
            reachable_since = time.monotonic()
