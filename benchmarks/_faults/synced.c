/* Preloaded into every party. Each file that is synced is copied to $SYNCED_COPIES/DEVICE-INODE,
   which is then all that a power cut leaves of it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

int fsync(int file) {
    const char *copies = getenv("SYNCED_COPIES");
    char kept[PATH_MAX], partial[PATH_MAX + 16], again[32];
    struct stat about;
    if (fstat(file, &about)) return -1;
    if (!copies || !S_ISREG(about.st_mode)) return 0;
    snprintf(kept, sizeof kept, "%s/%lu-%lu", copies, about.st_dev, about.st_ino);
    snprintf(partial, sizeof partial, "%s.%d", kept, gettid());
    snprintf(again, sizeof again, "/proc/self/fd/%d", file);
    /* Only where it must be opened again, since closing it would drop SQLite's locks. */
    int write_only = (fcntl(file, F_GETFL) & O_ACCMODE) == O_WRONLY;
    int source = write_only ? open(again, O_RDONLY | O_CLOEXEC) : file;
    int copy = open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    off_t done = 0;
    ssize_t sent;
    while ((sent = sendfile(copy, source, &done, 1 << 30)) > 0) continue;
    if (write_only) close(source);
    close(copy);
    return sent < 0 ? -1 : rename(partial, kept);
}

int fdatasync(int file) { return fsync(file); }
