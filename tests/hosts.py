"""Stand-ins for machines that differ from this one."""

import errno
from concurrent.futures import ThreadPoolExecutor


def without_landlock(action, error=errno.ENOSYS):
    """Call it where Landlock's system call fails: in a thread, and all that the thread starts."""

    def filtered():
        import pyseccomp

        rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        rules.add_rule(pyseccomp.ERRNO(error), "landlock_create_ruleset")
        rules.load()
        return action()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(filtered).result()
