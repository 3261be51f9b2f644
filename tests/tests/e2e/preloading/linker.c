/* Exchanges bytes with an echo server, around the use of the dynamic linker that its second argument names. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static struct sockaddr_in server = {.sin_family = AF_INET};
static sem_t is_in_linker;

static int exchange(void) {
    char echo;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert(connect(fd, (struct sockaddr *)&server, sizeof server) == 0);
    for (int i = 0; i < 3000; i++) assert(write(fd, "a", 1) == 1 && read(fd, &echo, 1) == 1);
    return fd;
}

static void by_version(void) {
    char echo[3];
    int fd = exchange();
    typeof(&write) found =
        dlvsym(RTLD_NEXT, "write", "GLIBC_2.2.5") ?: dlvsym(RTLD_NEXT, "write", "GLIBC_2.17");
    assert(write(fd, "a", 1) == 1 && found(fd, "b", 1) == 1 && write(fd, "c", 1) == 1);
    assert(recv(fd, echo, 3, MSG_WAITALL) == 3 && !memcmp(echo, "abc", 3));
}

static int stay(struct dl_phdr_info *object, size_t size, void *unused) {
    sem_post(&is_in_linker);
    return pause();
}

static void *enter_linker(void *unused) { return (void *)(long)dl_iterate_phdr(stay, NULL); }

static void leave_a_thread_in_the_linker(void) {
    pthread_t thread;
    alarm(20);
    assert(!sem_init(&is_in_linker, 0, 0) && !pthread_create(&thread, NULL, enter_linker, NULL));
    assert(!sem_wait(&is_in_linker));
}

static void work_beside_that_thread(void) {
    leave_a_thread_in_the_linker(), exchange(), _exit(0);
}

static void look_up_beside_that_thread(void) {
    exchange(), leave_a_thread_in_the_linker();
    _exit(!dlsym(RTLD_DEFAULT, "getpid"));
}

static void fork_beside_that_thread(void) {
    int status;
    leave_a_thread_in_the_linker();
    if (fork() == 0) alarm(20), exchange(), _exit(0);
    assert(wait(&status) > 0 && status == 0);
    _exit(0);
}

static void load_under_seccomp(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_preadv2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    exchange();
    assert(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    assert(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code}));
    assert(dlopen("./plugin.so", RTLD_NOW));
}

/* With its file out of reach, the code can be read only in memory. */
static void protect_code(void) {
    long pages = (long)dlsym(dlopen("./plugin.so", RTLD_NOW), "spare_pages");
    assert(!mprotect((void *)((pages | 0xffff) + 1), 1 << 16, PROT_NONE) && !chdir("/"));
    exchange();
}

static void lock_a_file_with_a_librarys_number(void) {
    char path[32];
    int status, fd = memfd_create("library", 0);
    assert(sendfile(fd, open("plugin.so", O_RDONLY), NULL, 1 << 30) > 0);
    sprintf(path, "/proc/self/fd/%d", fd);
    assert(dlopen(path, RTLD_NOW) && dup2(memfd_create("database", 0), fd) == fd);
    assert(!lockf(fd, F_LOCK, 1));
    exchange();
    if (fork() == 0) _exit(lockf(fd, F_TEST, 1) == 0);
    assert(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv) {
    assert(argc == 3);
    server.sin_port = htons(5201), server.sin_addr.s_addr = inet_addr(argv[1]);
    if (!strcmp(argv[2], "dlvsym")) by_version();
    if (!strcmp(argv[2], "work")) work_beside_that_thread();
    if (!strcmp(argv[2], "dlsym")) look_up_beside_that_thread();
    if (!strcmp(argv[2], "fork")) fork_beside_that_thread();
    if (!strcmp(argv[2], "seccomp")) load_under_seccomp();
    if (!strcmp(argv[2], "protected")) protect_code();
    if (!strcmp(argv[2], "descriptor")) lock_a_file_with_a_librarys_number();
}
