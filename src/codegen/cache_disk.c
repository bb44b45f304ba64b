/* An entry is a file named by its key: its content, then a digest of the key and the content. It is
 * written aside and renamed, so processes need no lock between them. */
#include "codegen/cache_disk.h"

#include "base/process.h"
#include "shapefuse/system.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEFAULT_MEGABYTES = 1024, BLOCK = 4096, KEY_LETTERS = 64, NAME_ROOM = 128 };

/* Holds a byte for each block written since the last count, so a write need not list the folder. */
static const char ledger_name[] = "ledger";
static const char variant_suffix[] = ".variant";

static sf_status locate(char path[PATH_MAX], sf_error *err) {
  const char *root = sf_setting("SHAPEFUSE_CACHE_DIR"), *middle = "";
  if (!root) {
    root = sf_setting("XDG_CACHE_HOME");
    middle = "/shapefuse";
    if (!root || root[0] != '/') root = sf_setting("HOME"), middle = "/.cache/shapefuse";
  }
  if (root && snprintf(path, PATH_MAX, "%s%s/kernels", root, middle) < PATH_MAX) return SF_OK;
  return sf_fail(err, SF_ERR_IO, "the cache has no folder: %s. Set SHAPEFUSE_CACHE_DIR.",
                 root ? "its path is too long" : "HOME is not set");
}

/* The cache holds code that we run, so no one else may be able to write it. */
static bool is_private(int file) {
  struct stat about;
  return !fstat(file, &about) && about.st_uid == geteuid() && !(about.st_mode & 0022);
}

static sf_status open_folder(sf_disk *disk, char path[PATH_MAX], bool create, sf_error *err) {
  double megabytes;
  disk->folder = -1;
  SF_TRY(sf_number_setting("SHAPEFUSE_CACHE_MAX_MB", DEFAULT_MEGABYTES, &megabytes, err));
  disk->limit_bytes = (int64_t)(megabytes * (1 << 20));
  SF_TRY(locate(path, err));
  int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0 && errno == ENOENT) {
    if (!create) return SF_OK;
    if (sf_make_folders(path)) folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  }
  if (folder < 0)
    return sf_fail(err, SF_ERR_IO,
                   "cannot open the cache %s: %s. Set SHAPEFUSE_CACHE_DIR to a folder of yours.",
                   path, strerror(errno));
  if (!is_private(folder)) {
    close(folder);
    return sf_fail(err, SF_ERR_IO,
                   "the cache %s is not used, because another user can write to it. Make it yours "
                   "with mode 700, or set SHAPEFUSE_CACHE_DIR.",
                   path);
  }
  disk->folder = folder;
  return SF_OK;
}

sf_status sf_disk_open(sf_disk *disk, sf_error *err) {
  char path[PATH_MAX];
  return open_folder(disk, path, true, err);
}

void sf_disk_close(sf_disk *disk) {
  if (disk->folder >= 0) close(disk->folder);
  disk->folder = -1;
}

static void name_entry(sf_disk_kind kind, const sf_digest *key, char name[NAME_ROOM]) {
  for (int i = 0; i < SF_COUNT(key->bytes); i++) snprintf(name + 2 * i, 3, "%02x", key->bytes[i]);
  if (kind == SF_DISK_VARIANT) memcpy(name + KEY_LETTERS, variant_suffix, sizeof variant_suffix);
}

static sf_digest seal(const sf_digest *key, sf_blob content) {
  sf_hasher hasher = sf_hasher_start();
  sf_hasher_add(&hasher, key, sizeof *key);
  sf_hasher_add(&hasher, content.data, content.size);
  return sf_hasher_finish(&hasher);
}

static bool unseal(const sf_digest *key, sf_blob *entry) {
  if (entry->size < sizeof(sf_digest)) return false;
  entry->size -= sizeof(sf_digest);
  sf_digest expected = seal(key, *entry);
  return !memcmp(entry->data + entry->size, &expected, sizeof expected);
}

bool sf_disk_get(const sf_disk *disk, sf_disk_kind kind, const sf_digest *key,
                 sf_blob *out_content) {
  if (disk->folder < 0) return false;
  char name[NAME_ROOM];
  name_entry(kind, key, name);
  int file = openat(disk->folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return false;
  sf_blob entry = {0};
  bool found = is_private(file) && sf_read_file(file, &entry) && unseal(key, &entry);
  if (found) {
    futimens(file, NULL); /* eviction goes by last use */
    *out_content = entry;
  } else {
    free(entry.data);
  }
  close(file);
  return found;
}

static int64_t blocks_for(int64_t bytes) { return sf_ceildiv(bytes, BLOCK); }

/* Entries, and what a killed writer left of one. */
static bool examine(int folder, const char *name, struct stat *about) {
  return strspn(name, "0123456789abcdef") == KEY_LETTERS && strlen(name) < NAME_ROOM &&
         !fstatat(folder, name, about, AT_SYMLINK_NOFOLLOW);
}

typedef struct {
  char name[NAME_ROOM];
  int64_t used, blocks;
} resident;

typedef struct {
  resident *items;
  int64_t count, capacity, blocks, variants;
} census;

static void count_resident(void *context, int folder, const char *name) {
  census *all = context;
  struct stat about;
  if (!examine(folder, name, &about) || (all->items && all->count == all->capacity)) return;
  resident found = {.used = about.st_mtim.tv_sec * 1000000 + about.st_mtim.tv_nsec / 1000,
                    .blocks = blocks_for(about.st_size)};
  memcpy(found.name, name, strlen(name));
  if (all->items) all->items[all->count] = found;
  all->count++;
  all->variants += !strcmp(name + KEY_LETTERS, variant_suffix);
  all->blocks += found.blocks;
}

static int by_last_use(const void *a, const void *b) {
  int64_t left = ((const resident *)a)->used, right = ((const resident *)b)->used;
  return (left > right) - (left < right);
}

/* Removes the least recently used until `allowed` blocks remain. Returns those that do, or -1. */
static int64_t evict(int folder, int64_t allowed) {
  census all = {0};
  sf_list_folder(folder, count_resident, &all);
  all = (census){sf_heap_alloc((size_t)all.count * sizeof(resident)), .capacity = all.count};
  if (!all.items) return -1;
  sf_list_folder(folder, count_resident, &all);
  qsort(all.items, (size_t)all.count, sizeof(resident), by_last_use);
  for (int64_t i = 0; i < all.count && (all.blocks > allowed || !allowed); i++)
    if (!unlinkat(folder, all.items[i].name, 0) || errno == ENOENT)
      all.blocks -= all.items[i].blocks;
  free(all.items);
  return all.blocks;
}

/* Books room for an entry before it is written. */
static bool reserve(const sf_disk *disk, int64_t blocks) {
  int64_t limit = disk->limit_bytes / BLOCK;
  if (blocks > limit) return false;
  int ledger = openat(disk->folder, ledger_name,
                      O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
  if (ledger < 0) return false;
  off_t booked = lseek(ledger, 0, SEEK_END);
  bool reserved = true;
  if (booked <= 0 || booked + blocks > limit) {
    int64_t kept = evict(disk->folder, sf_min(limit - blocks, booked > 0 ? limit / 4 * 3 : limit));
    reserved = kept >= 0 && !ftruncate(ledger, kept);
  }
  static const char marks[256];
  for (int64_t left = blocks; reserved && left > 0; left -= SF_COUNT(marks))
    reserved = sf_write_file(ledger, marks, (size_t)sf_min(left, SF_COUNT(marks)));
  close(ledger);
  return reserved;
}

void sf_disk_put(const sf_disk *disk, sf_disk_kind kind, const sf_digest *key, sf_blob content) {
  static atomic_uint writes;
  sf_digest checksum = seal(key, content);
  if (disk->folder < 0 || !reserve(disk, blocks_for((int64_t)(content.size + sizeof checksum))))
    return;
  char name[NAME_ROOM], aside[NAME_ROOM];
  name_entry(kind, key, name);
  snprintf(aside, sizeof aside, "%.64s.%d.%u", name, getpid(), ++writes);
  int file = openat(disk->folder, aside, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) return;
  bool whole = sf_write_file(file, content.data, content.size) &&
               sf_write_file(file, &checksum, sizeof checksum);
  if (close(file) || !whole || renameat(disk->folder, aside, disk->folder, name))
    unlinkat(disk->folder, aside, 0);
}

sf_status sf_cache_describe(sf_cache_info *out_info, sf_error *err) {
  _Static_assert(sizeof out_info->folder >= PATH_MAX, "the folder holds any path");
  sf_disk disk;
  census all = {0};
  *out_info = (sf_cache_info){0};
  SF_TRY(open_folder(&disk, out_info->folder, false, err));
  if (disk.folder >= 0) sf_list_folder(disk.folder, count_resident, &all);
  sf_disk_close(&disk);
  out_info->entries = all.count - all.variants;
  out_info->bytes = all.blocks * BLOCK;
  out_info->limit_bytes = disk.limit_bytes;
  return SF_OK;
}

sf_status sf_cache_clear(sf_error *err) {
  char path[PATH_MAX];
  sf_disk disk;
  SF_TRY(open_folder(&disk, path, false, err));
  if (disk.folder < 0) return SF_OK;
  unlinkat(disk.folder, ledger_name, 0);
  int64_t kept = evict(disk.folder, 0);
  sf_disk_close(&disk);
  if (kept < 0) return sf_out_of_memory(err);
  if (kept == 0) return SF_OK;
  return sf_fail(err, SF_ERR_IO, "cannot empty the cache %s. Check that it is writable.", path);
}
