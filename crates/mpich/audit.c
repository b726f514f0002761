/* For LD_AUDIT: whenever a process asks the loader for MPICH's library, it gets the libmpi.so.12 beside this file.
 *
 * That beats an RPATH, works for a late dlopen, and leaves other programs alone. It is in C since an auditor gets its own
 * copy of each library that it needs, and every process of a job loads it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *own_path;
static char translation[PATH_MAX], **arguments;

/* The loader passes a constructor the arguments of main. */
__attribute__((constructor)) static void keep_arguments(int argc, char **argv) {
    (void)argc;
    arguments = argv;
}

unsigned la_version(unsigned version) {
    Dl_info own;
    if (!dladdr(translation, &own)) return 0;
    own_path = own.dli_fname;
    snprintf(translation, sizeof translation, "%.*slibmpi.so.12", (int)(basename(own_path) - own_path), own_path);
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

static int is_named(const char *path, const char *library) {
    const char *name = basename(path);
    size_t length = strlen(library);
    return !strncmp(name, library, length) && (!name[length] || name[length] == '.');
}

static int is_mpich(const char *path) { return is_named(path, "libmpi.so.12") || is_named(path, "libmpich.so.12"); }

/* ThreadSanitizer's library cannot be loaded after an auditor, for want of static thread-local storage. */
static void restart_without_auditor(void) {
    const char *auditors = getenv("LD_AUDIT");
    if (!auditors || strcmp(auditors, own_path)) return;
    unsetenv("LD_AUDIT");
    execv("/proc/self/exe", arguments);
}

static int has_main_begun;
void la_preinit(uintptr_t *cookie) {
    (void)cookie;
    has_main_begun = 1;
}

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    (void)cookie, (void)flag;
    if (!has_main_begun && is_named(name, "libtsan.so")) restart_without_auditor();
    /* libmpi.so is a link, which may as well lead to Open MPI. */
    char file[PATH_MAX];
    int is_link = strchr(name, '/') && (is_named(name, "libmpi.so") || is_named(name, "libmpich.so"));
    return is_mpich(name) || (is_link && realpath(name, file) && is_mpich(file)) ? translation : (char *)name;
}
