"""The site's own warm-up, then any source."""

import plain_worker

from wardsum.sandbox import worker

work = plain_worker.work


def warm_up():
    plain_worker.warm_up()
    worker.warm_up()
