/* Usage: cases list | cases subject|peer INTERFACE CASE...
 * The two sides' standard inputs are the ends of one Unix socket. */
#include "case.h"
#include <stdarg.h>

enum { TIMEOUT_SECONDS = 30 };

bool subject, loopback, same_host, late;
const char *interface;
char buffer[1 << 17];

static struct entry {
    const char *file, *name, *traits;
    void (*run)(void);
} entries[512];
static int entry_count;
static timer_t watchdog;
static bool parted;

void enrol(const char *file, const char *name, const char *traits, void (*run)(void)) {
    CHECK(entry_count < COUNT(entries));
    entries[entry_count++] = (struct entry){file, name, traits, run};
}

/* One write a line and no stdio buffer, since cases fork, exec and get killed. */
static void print(int fd, const char *prefix, const char *format, va_list arguments) {
    char line[512];
    int saved = errno, len = sprintf(line, "%s", prefix);
    vsnprintf(line + len, sizeof line - len - 1, format, arguments);
    strcat(line, "\n");
    if (write(fd, line, strlen(line)) < 0) abort();
    errno = saved;
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print(1, "", format, arguments);
    va_end(arguments);
}

void note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print(2, "## ", format, arguments);
    va_end(arguments);
}

long show(const char *what, long result) {
    if (result == -1)
        say("%s = %s", what, strerrorname_np(errno));
    else
        say("%s = %ld", what, result);
    return result;
}

long show_read(const char *what, long result) {
    if (result <= 0) return show(what, result);
    say("%s = %ld \"%.63s\"", what, result, buffer);
    return result;
}

void fail(const char *file, int line, const char *what) {
    say("%s:%d: failed: %s (errno %s)", file, line, what, strerrorname_np(errno));
    note("failed");
    _exit(1);
}

long swap(long value) {
    if (parted) return 0;
    bool met = send(LINE, &value, sizeof value, MSG_NOSIGNAL) == sizeof value &&
               TEMP_FAILURE_RETRY(read(LINE, &value, sizeof value)) == sizeof value;
    if (!met) _exit(2);
    return value;
}

void part(void) {
    meet();
    parted = true;
    if (subject) note("complete");
}

void renew_timeout(void) {
    const char *timeout = getenv("BEHAVIOUR_TIMEOUT");
    struct itimerspec limit = {.it_value.tv_sec = timeout ? atoi(timeout) : TIMEOUT_SECONDS};
    timer_settime(watchdog, 0, &limit, NULL);
}

static void run(const struct entry *entry) {
    unsigned hash = 0;
    for (const char *c = entry->name; *c; c++) hash = hash * 31 + *c;
    family = hash & 4 ? AF_INET6 : AF_INET;
    subject_accepts = hash & 8;

    renew_timeout();
    say("== %s", entry->name);
    fprintf(stderr, "== %s\n", entry->name);
    meet();
    entry->run();
    meet();
    closefrom(FIRST_FREE);
    signal(SIGPIPE, SIG_IGN);
    note("complete");
}

int main(int count, char **arguments) {
    if (count < 4) {
        for (struct entry *e = entries; e < entries + entry_count; e++)
            say("%s %s %s", e->file, e->name, e->traits);
        return 0;
    }
    subject = !strcmp(arguments[1], "subject");
    interface = arguments[2];
    loopback = !strcmp(interface, "lo");
    same_host = getenv("LD_PRELOAD") && !getenv("XLIO_INTERFACES");
    late = atoi(getenv("XLIO_ADOPT_AFTER")) != 0;

    OK(dup3(0, LINE, O_CLOEXEC));
    closefrom(FIRST_FREE);
    close(0);
    CHECK(open("/dev/null", O_RDONLY) == 0);
    signal(SIGPIPE, SIG_IGN);
    struct sigevent kill = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    OK(timer_create(CLOCK_MONOTONIC, &kill, &watchdog));

    for (int i = 3; i < count; i++)
        for (struct entry *e = entries; e < entries + entry_count; e++)
            if (!strcmp(e->name, arguments[i])) run(e);
    /* This also shows that nothing of the library's keeps the subject's descriptors open. */
    if (!subject) CHECK(read(LINE, buffer, 1) <= 0);
    return 0;
}
